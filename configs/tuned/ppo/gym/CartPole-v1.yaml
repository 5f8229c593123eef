total_steps: 100000
rollout:
  steps: 32
algo:
  lr: 0.001
  lr_schedule: linear
  epochs: 10
  gamma: 0.98
  gae_lambda: 0.8
eval:
  every_steps: 10000
