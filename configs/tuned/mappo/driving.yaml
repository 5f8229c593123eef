total_steps: 2000000
env:
  num_envs: 128
  observation: tracked
  # Left free, the head is learned too slowly, and ends up looking away from the traffic.
  turn_head: false
  # A few hundred real scenes alone are learned by heart.
  generated_share: 0.35
  mirror: true
  scene_pool: 256
  episodes_per_scene: 32
  # Nocturne's shaping pays for every step, and so for driving past a goal that comes early.
  shaping: none
  collision_penalty: 5.0
  log_reward: 0.1
rollout:
  steps: 16
policy:
  hidden: [128, 128]
  activation: relu
  layer_norm: true
algo:
  optimizer: soap
  lr: 0.007
  lr_schedule: linear
  critic_lr_factor: 1.5
  epochs: 1
  minibatch_size: 1536
  gae_lambda: 0.8
  value_clip: null
  entropy_weight: 0.005
  entropy_schedule: linear
eval:
  every_steps: 400000
  episodes: 64
