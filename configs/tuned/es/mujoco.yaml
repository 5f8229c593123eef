total_steps: 8000000
env:
  # More would spread a step's fixed cost more thinly, but make every result older.
  num_envs: 48
rollout:
  steps: 64
policy:
  hidden: []
algo:
  sigma: 0.025
  batch_size: 32
  top_k: 8
  lr: 0.03
  lr_schedule: linear
eval:
  every_steps: 1000000
  episodes: 8
