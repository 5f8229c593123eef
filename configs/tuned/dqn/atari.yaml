total_steps: 10000000
env:
  num_envs: 16
replay:
  warmup: 10000
  batch_size: 64
  updates_per_step: 0.0625
policy:
  conv: [[16, 8, 4], [32, 4, 2]]
  conv_features: 256
  normalize_pixels: true
algo:
  lr: 0.001
  n_step: 5
  reward_clip: 1.0
  final_epsilon: 0.01
  epsilon_steps: 250000
eval:
  every_steps: 250000
  # A greedy policy that never serves again, as in Breakout, makes an evaluation last for minutes.
  deterministic: false
