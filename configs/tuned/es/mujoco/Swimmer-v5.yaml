total_steps: 1000000
env:
  num_envs: 32
policy:
  normalize_vectors: false
algo:
  # Wide, or the search can settle on one stroke and a glide, which returns about 50.
  sigma: 0.3
  batch_size: 16
  top_k: 4
  lr: 0.7
eval:
  every_steps: 200000
