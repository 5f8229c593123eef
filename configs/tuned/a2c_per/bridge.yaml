total_steps: 22000000
env:
  num_envs: 1024
  observation: compact
  state: tricks
  # In pure self-play, a clone forgets how to bid against its teacher's system.
  opponents: [self, init_from, init_from]
rollout:
  steps: 16
replay:
  # A player seldom makes more calls, and every sequence is padded to this.
  sequence_length: 10
  capacity: 4000
  warmup: 2000
  batch_size: 400
  alpha: 0.6
  beta: 1.0
  ratio: 1.5
  sync_every: 2
policy:
  hidden: [256, 256]
  activation: relu
  critic: central
  normalize_vectors: false
  # Mostly passes and low bids at first. From uniform calls every auction ends in a grand slam.
  initial_logits: [[0, 3], [1, 0], [2, -1], [3, 0], [37, -7]]
algo:
  optimizer: soap
  lr: 0.003
  lr_schedule: linear
  gamma: 1.0
  advantage: gae
  # The critic sees the tricks and the first table's score, and so is worth bootstrapping from.
  gae_lambda: 0.6
  value_weight: 0.25
  # At 0.15, a clone's conventions dissolve.
  entropy_weight: 0.05
  entropy_schedule: linear
eval:
  at_start: true
  every_steps: 2000000
  episodes: 500
checkpoint:
  keep_best: 5
