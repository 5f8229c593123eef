total_steps: 100000
rollout:
  steps: 64
algo:
  lr: 0.001
  lr_schedule: linear
  epochs: 10
  # With a short horizon it learns to balance, and then to run off the track.
  gae_lambda: 0.98
eval:
  every_steps: 10000
