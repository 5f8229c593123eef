total_steps: 1000000
env:
  observation: compact
rollout:
  steps: 16
policy:
  hidden: [128, 128]
  activation: relu
  critic: shared
  normalize_vectors: false
algo:
  lr: 0.003
  lr_schedule: linear
eval:
  at_start: true
  every_steps: 250000
  episodes: 500
checkpoint:
  keep_best: 5
