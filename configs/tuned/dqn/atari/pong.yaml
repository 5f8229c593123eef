total_steps: 600000
# Above the usual mark of 18, since even a confirmed evaluation leans to the lucky side.
stop_at_score: 18.5
env:
  frame_size: 42
  frame_stack: 3
  crop_top: 34
  crop_bottom: 16
  terminal_on_reward: true
replay:
  warmup: 5000
  alpha: 0.5
  beta: 0.5
policy:
  conv: [[16, 6, 3], [32, 4, 2]]
  conv_features: 128
  # The three rows and columns that these leave unread lie at the edge of the court.
  conv_padding: false
  min_pixel_std: 0.016
algo:
  lr: 0.002
  tau: 0.05
  # These and the priorities bias the values, which matters little where a point is always worth 1.
  huber_delta: 0.1
  correct_returns: false
  epsilon_steps: 40000
eval:
  deterministic: true
  # The mean of recent games lags far behind the policy.
  min_train_return: -12
  every_steps: 20480
  episodes: 3
  # A policy that averages +15 can win four games in a row by 20.
  confirm_episodes: 18
  max_episode_steps: 2500
