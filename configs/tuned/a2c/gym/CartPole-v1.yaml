total_steps: 60000
env:
  num_envs: 16
rollout:
  steps: 8
algo:
  lr: 0.003
  lr_schedule: linear
  gamma: 0.98
eval:
  every_steps: 20000
