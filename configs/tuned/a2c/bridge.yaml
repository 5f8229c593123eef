total_steps: 10000000
env:
  observation: compact
  num_envs: 64
rollout:
  steps: 64
policy:
  hidden: [128, 128]
  activation: relu
  critic: shared
  normalize_vectors: false
  # Mostly passes and low bids at first. From uniform calls every auction ends in a grand slam.
  initial_logits: [[0, 3], [1, 0], [2, -1], [3, 0], [37, -7]]
algo:
  lr: 0.002
  lr_schedule: linear
  gamma: 1.0
  # The second table's values know nothing of the first, so only a rollout's end bootstraps.
  advantage: gae
  gae_lambda: 1.0
  value_weight: 0.25
  entropy_weight: 0.06
  entropy_schedule: linear
eval:
  at_start: true
  every_steps: 1000000
  episodes: 500
checkpoint:
  keep_best: 5
