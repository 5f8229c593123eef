total_steps: 1000000
rollout:
  steps: 16
policy:
  hidden: [128, 128]
  activation: relu
  critic: shared
algo:
  lr: 0.003
  lr_schedule: linear
eval:
  at_start: true
  every_steps: 250000
  episodes: 500
checkpoint:
  keep_best: 5
