total_steps: 1000000
env:
  num_envs: 64
  # A few real scenes alone are learned by heart.
  generated_share: 0.6
  # Left free, the head is learned too slowly, and ends up looking away from the traffic.
  turn_head: false
rollout:
  steps: 20
policy:
  hidden: [128, 64]
  activation: relu
  layer_norm: true
algo:
  lr: 0.002
  lr_schedule: linear
  epochs: 2
  minibatch_size: 1024
  gae_lambda: 0.9
  entropy_weight: 0.003
eval:
  every_steps: 250000
  episodes: 64
