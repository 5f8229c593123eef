total_steps: 60000
env:
  num_envs: 16
rollout:
  steps: 16
replay:
  capacity: 500
  warmup: 50
  ratio: 2
algo:
  lr: 0.003
  lr_schedule: linear
  gamma: 0.98
eval:
  every_steps: 20000
