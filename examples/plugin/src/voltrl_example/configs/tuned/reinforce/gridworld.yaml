total_steps: 100000
env:
  num_envs: 16
rollout:
  steps: 64
algo:
  lr: 0.003
  gamma: 0.95
