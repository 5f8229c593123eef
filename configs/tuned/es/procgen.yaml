total_steps: 100000000
env:
  num_envs: 16
rollout:
  steps: 32
policy:
  encoder: impala
  conv_features: 256
  hidden: []
  normalize_vectors: false
  recurrent: lstm
  memory_size: 256
  batch_norm: true
algo:
  sample_actions: true
eval:
  every_steps: 1000000
