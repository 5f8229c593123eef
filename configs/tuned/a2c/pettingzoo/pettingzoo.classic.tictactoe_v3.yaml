total_steps: 80000
env:
  num_envs: 32
rollout:
  steps: 8
policy:
  hidden: [128, 128]
  activation: relu
algo:
  lr: 0.004
  lr_schedule: linear
  critic_lr_factor: 1.0
  gamma: 1.0
  gae_lambda: 0.5
  normalize_advantages: false
  # Self-play must keep making mistakes, or it never learns to answer those of others.
  entropy_weight: 0.3
eval:
  at_start: true
  every_steps: 40000
  episodes: 128
