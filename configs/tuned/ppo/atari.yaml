total_steps: 10000000
env:
  num_envs: 32
rollout:
  steps: 32
policy:
  conv: [[16, 8, 4], [32, 4, 2]]
  conv_features: 256
  normalize_pixels: true
  normalize_values: false
  normalizer_warmup_steps: 4096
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
  reward_clip: 1.0
  # Points are rare. Scaling up the noise between them drives the policy into a corner.
  min_advantage_std: 0.4
eval:
  every_steps: 250000
  # A greedy policy that never serves again, as in Breakout, makes an evaluation last for minutes.
  deterministic: false
