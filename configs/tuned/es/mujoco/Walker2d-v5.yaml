total_steps: 25000000
env:
  num_envs: 112
algo:
  # With the whole bonus it learns to stand still, and with none to sprint and fall.
  alive_bonus: 0.5
  batch_size: 64
  top_k: 16
  # While most probes fall early, one that stays up holds back many batches.
  max_delay: 20
  sigma: 0.04
  lr: 0.08
eval:
  every_steps: 500000
