total_steps: 2000000
env:
  num_envs: 16
  frame_size: 42
rollout:
  steps: 32
policy:
  conv: [[32, 6, 3], [32, 4, 2]]
  # The three rows and columns that these leave unread lie beyond the wall and the paddle.
  conv_padding: false
  conv_features: 256
  normalize_pixels: true
  min_pixel_std: 0.016
  normalize_values: false
  normalizer_warmup_steps: 2048
algo:
  optimizer: adam
  bounds_weight: 0.0
  lr: 0.001
  lr_schedule: linear
  epochs: 3
  gamma: 0.99
  gae_lambda: 0.9
  entropy_weight: 0.01
  value_weight: 1.0
  min_advantage_std: 0.4
eval:
  every_steps: 100000
  episodes: 2
  # Two greedy copies of one policy can repeat one rally for ever.
  deterministic: false
