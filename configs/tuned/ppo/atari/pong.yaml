total_steps: 1000000
# Above the usual mark of 18, so that the luck of a later evaluation does not take it below.
stop_at_score: 18.5
env:
  num_envs: 16
  frame_size: 42
  frame_stack: 3
  crop_top: 34
  crop_bottom: 16
  terminal_on_reward: true
policy:
  conv: [[16, 6, 3], [32, 4, 2]]
  conv_features: 128
  # The three rows and columns that these leave unread lie at the edge of the court.
  conv_padding: false
  layer_norm: true
  min_pixel_std: 0.016
algo:
  optimizer: soap
  max_precondition_dim: 1024
  lr: 0.003
  lr_schedule: [[0, 1], [450000, 0.3]]
  epochs: 2
  minibatch_size: 128
  gae_lambda: 0.5
  clip: 0.3
  value_weight: 4.0
  # Won points are rare at first, and PPO alone would learn from each only once.
  sil_weight: 0.5
  sil_batch_size: 32
  sil_min_return: 0.5
eval:
  # The greedy policy often wins by 18 while the sampled one has only just drawn level.
  deterministic: true
  # The mean of recent games lags far behind the policy.
  min_train_return: -9
  every_steps: 20480
  episodes: 4
  # With a frame skip of 4, the no-op starts lead a greedy policy into as few as four different
  # games. These many are likely to meet the one that it plays worst.
  confirm_episodes: 16
  max_episode_steps: 2500
# Each one that is kept costs an evaluation at the end.
checkpoint:
  keep_best: 1
# A GPU's time goes on the number of passes and not on their size, so it pays to make fewer.
with_gpu:
  8:
    env: {num_envs: 32}
    algo: {minibatch_size: 256, sil_batch_size: 64}
  16:
    total_steps: 2000000
    env: {num_envs: 64}
    algo: {minibatch_size: 512, sil_batch_size: 128, lr_schedule: [[0, 1], [900000, 0.3]]}
    eval: {every_steps: 40960, episodes: 16}
