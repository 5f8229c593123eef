total_steps: 2000000
env:
  num_envs: 128
  generated_share: 0.25
  mirror: true
  stagger: true
  scene_pool: 256
  episodes_per_scene: 32
  shaping: none
  collision_penalty: 8.0
  log_reward: 0.1
rollout:
  steps: 16
policy:
  hidden: [256, 256]
  activation: relu
  layer_norm: true
  # The observation has no clock. Unless the critic does, nothing tells a late vehicle to hurry.
  critic: central
  # Mostly steering and looking straight ahead at first.
  initial_logits: [[1, 0, -5], [1, 10, 0], [1, 20, -5], [2, 0, -4], [2, 2, 0], [2, 4, -4]]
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
  every_steps: 500000
  episodes: 40
