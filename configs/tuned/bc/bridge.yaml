total_steps: 3000000
env:
  observation: compact
  state: tricks
rollout:
  steps: 16
policy:
  hidden: [256, 256]
  activation: relu
  # Cloning leaves it untrained, but self-play from the clone keeps the clone's networks.
  critic: central
  normalize_vectors: false
algo:
  optimizer: soap
  lr: 0.004
  minibatch_size: 768
  lr_schedule: linear
eval:
  at_start: true
  every_steps: 500000
  episodes: 500
checkpoint:
  keep_best: 5
