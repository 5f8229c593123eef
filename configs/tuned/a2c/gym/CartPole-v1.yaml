total_steps: 100000
env:
  num_envs: 32
rollout:
  steps: 64
policy:
  # Larger networks learn to balance, and then to run off the track.
  hidden: [16]
algo:
  optimizer: soap
  lr: 0.03
  lr_schedule: linear
  gae_lambda: 1.0
eval:
  every_steps: 25000
