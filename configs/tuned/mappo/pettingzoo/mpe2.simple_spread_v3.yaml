total_steps: 1500000
env:
  num_envs: 96
  # Its state is only the observations again, worked out a second time.
  use_state: false
rollout:
  steps: 25
policy:
  hidden: [128, 128]
  activation: relu
  layer_norm: true
algo:
  lr: 0.0015
  lr_schedule: linear
  epochs: 3
  minibatch_size: 900
  gamma: 0.92
  # At 0.5 and below, the agents settled near the landmarks and never on them.
  gae_lambda: 0.75
  entropy_weight: 0.02
  entropy_schedule: linear
eval:
  every_steps: 250000
  episodes: 96
