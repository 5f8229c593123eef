total_steps: 48000000
env:
  num_envs: 1024
  observation: compact
  state: tricks
  # In pure self-play, a clone forgets how to bid against its teacher's system.
  opponents: [self, init_from, init_from, init_from, init_from]
rollout:
  steps: 32
policy:
  hidden: [256, 256]
  activation: relu
  critic: central
  normalize_vectors: false
  # Mostly passes and low bids at first. From uniform calls every auction ends in a grand slam.
  initial_logits: [[0, 3], [1, 0], [2, -1], [3, 0], [37, -7]]
algo:
  lr: 0.003
  lr_schedule: linear
  epochs: 1
  minibatch_size: 4096
  gamma: 1.0
  gae_lambda: 0.6
  value_weight: 0.25
  # Most calls should have next to no chance.
  bounds_weight: 0.0
  entropy_weight: 0.075
  entropy_schedule: linear
eval:
  at_start: true
  every_steps: 4000000
  episodes: 500
checkpoint:
  keep_best: 5
