total_steps: 24000
env:
  num_envs: 4
rollout:
  # Whole episodes under each of the protocols that ship.
  steps: 60
policy:
  critic: shared
  # Standardised, the tariffs would be hundreds of inputs of pure noise.
  normalize_vectors: false
algo:
  lr: 0.01
  lr_schedule: linear
  gamma: 1.0
  gae_lambda: 1.0
  center_across_envs: true
  advantages_per_agent: true
  # Summed over 138 heads, a bonus keeps offers random, and the highest of 26 binds a region.
  entropy_weight: 0.0
eval:
  every_steps: 4800
  # Neither the world nor a greedy policy draws anything.
  episodes: 1
