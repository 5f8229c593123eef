total_steps: 6000000
env:
  num_envs: 128
  # An empty slot costs as much memory as a full one, and most real scenes fill three.
  max_vehicles: 3
  eval_vehicles: 20
  generated_share: 0.35
  mirror: true
  stagger: true
  scene_pool: 256
  episodes_per_scene: 32
  shaping: none
  collision_penalty: 6.0
  log_reward: 0.05
rollout:
  steps: 16
policy:
  hidden: [128, 128]
  activation: relu
  layer_norm: true
  # The observation has no clock. Unless the critic does, nothing tells a late vehicle to hurry.
  critic: central
  set_hidden: [32, 32]
  set_items: 32
  # The goal is 1 m wide, and its distance is given in plain metres.
  softsign_gains: [3, 15]
  # Mostly steering and looking straight ahead at first.
  initial_logits: [[1, 0, -5], [1, 10, 0], [1, 20, -5], [2, 0, -4], [2, 2, 0], [2, 4, -4]]
algo:
  optimizer: soap
  lr: 0.005
  lr_schedule: linear
  epochs: 1
  minibatch_size: 1024
  gae_lambda: 0.8
  value_clip: null
  entropy_weight: 0.005
  entropy_schedule: linear
eval:
  every_steps: 1200000
  episodes: 40
