total_steps: 4000000
env:
  num_envs: 64
rollout:
  steps: 64
policy:
  hidden: []
algo:
  sigma: 0.03
  batch_size: 32
  lr: 0.02
  lr_schedule: linear
eval:
  every_steps: 1000000
  episodes: 8
