total_steps: 100000000
env:
  num_envs: 16
rollout:
  steps: 32
policy:
  conv: [[16, 8, 4], [32, 4, 2]]
  conv_features: 256
  batch_norm: true
algo:
  sample_actions: true
eval:
  every_steps: 1000000
  deterministic: false
