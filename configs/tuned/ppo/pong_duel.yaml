total_steps: 3400000
env:
  num_envs: 32
  frame_size: 42
  frame_stack: 3
  crop: true
  terminal_on_reward: true
rollout:
  steps: 32
policy:
  conv: [[16, 6, 3], [32, 4, 2]]
  # The three rows and columns that these leave unread lie at the edge of the court.
  conv_padding: false
  conv_features: 128
  layer_norm: true
  normalize_pixels: true
  min_pixel_std: 0.016
  normalize_values: false
  normalizer_warmup_steps: 2048
algo:
  optimizer: soap
  max_precondition_dim: 1024
  bounds_weight: 0.0
  lr: 0.003
  lr_schedule: linear
  epochs: 2
  minibatch_size: 512
  gamma: 0.99
  gae_lambda: 0.8
  clip: 0.3
  entropy_weight: 0.01
  entropy_schedule: linear
  value_weight: 4.0
  min_advantage_std: 0.4
eval:
  at_start: true
  every_steps: 1700000
  episodes: 8
  # Two greedy copies of one policy can repeat one rally for ever.
  deterministic: false
