total_steps: 3500000
env:
  num_envs: 256
  observation: tracked
  # Left free, the head is learned too slowly, and ends up looking away from the traffic.
  turn_head: false
  # A few hundred real scenes alone are learned by heart.
  generated_share: 0.25
  mirror: true
  stagger: true
  scene_pool: 256
  episodes_per_scene: 32
  # Nocturne's shaping pays for every step, and so for driving past a goal that comes early.
  shaping: none
  collision_penalty: 14.0
  # With less, vehicles run ahead of their logs. With more, they arrive too late.
  log_reward: 0.15
rollout:
  steps: 16
policy:
  hidden: [256, 256]
  activation: relu
  layer_norm: true
algo:
  optimizer: soap
  lr: 0.004
  lr_schedule: linear
  critic_lr_factor: 1.5
  epochs: 1
  minibatch_size: 2048
  gae_lambda: 0.8
  value_clip: null
  entropy_weight: 0.003
  entropy_schedule: linear
eval:
  every_steps: 700000
  episodes: 64
