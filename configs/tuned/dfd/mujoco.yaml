total_steps: 50000000
env:
  num_envs: 48
rollout:
  steps: 64
eval:
  every_steps: 1000000
  episodes: 8
