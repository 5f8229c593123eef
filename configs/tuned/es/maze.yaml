total_steps: 4000000
# Walking straight on scores 203, and the far edge 504.
stop_at_score: 450
workers: 0
env:
  num_envs: 44
rollout:
  steps: 100
policy:
  hidden: [16]
  normalize_vectors: false
algo:
  sigma: 0.3
  lr: 0.3
  sample_actions: true
  archive_size: 30
  novelty_states: 32
  # With nothing but novelty, a way out is found and then lost again.
  omega_max: 0.8
eval:
  every_steps: 100000
  episodes: 1
  confirm_episodes: 2
