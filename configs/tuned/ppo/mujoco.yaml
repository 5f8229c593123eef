total_steps: 2000000
env:
  num_envs: 32
rollout:
  steps: 128
policy:
  initial_std: 0.6
algo:
  lr: 0.0005
  lr_schedule: linear
  epochs: 8
  minibatch_size: 512
  entropy_weight: 0.0
eval:
  every_steps: 250000
