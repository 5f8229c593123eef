total_steps: 1000000
env:
  num_envs: 32
policy:
  normalize_vectors: false
algo:
  sigma: 0.15
  batch_size: 16
  top_k: 4
  lr: 0.4
