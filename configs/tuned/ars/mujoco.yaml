total_steps: 8000000
env:
  num_envs: 16
rollout:
  steps: 64
eval:
  every_steps: 1000000
  episodes: 8
