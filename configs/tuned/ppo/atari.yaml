total_steps: 10000000
env:
  num_envs: 16
  frame_size: 64
rollout:
  steps: 32
policy:
  conv: [[16, 8, 4], [32, 4, 2]]
  conv_features: 256
  normalize_pixels: true
  normalize_values: false
  normalizer_warmup_steps: 2048
algo:
  optimizer: muon
  lr: 0.002
  lr_schedule: linear
  epochs: 3
  gae_lambda: 0.9
  entropy_weight: 0.01
  value_weight: 8.0
  reward_clip: 1.0
