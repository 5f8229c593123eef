total_steps: 240000
env:
  num_envs: 256
rollout:
  steps: 16
policy:
  initial_std: 0.6
algo:
  lr: 0.003
  lr_schedule: linear
  epochs: 2
  minibatch_size: 1024
  gamma: 0.9
  gae_lambda: 0.8
  entropy_weight: 0.0
eval:
  every_steps: 240000
  episodes: 128
