total_steps: 25000000
env:
  num_envs: 112
algo:
  # Otherwise standing still is a good way to earn 1,000.
  alive_bonus: 1.0
  # While most probes fall early, one that stays up holds back many small batches.
  batch_size: 112
  top_k: 24
  max_delay: 20
  lr: 0.04
eval:
  every_steps: 500000
