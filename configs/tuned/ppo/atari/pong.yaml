total_steps: 1000000
# Above the usual mark of 18, since even a confirmed evaluation leans to the lucky side.
stop_at_score: 18.5
env:
  frame_size: 42
policy:
  conv: [[32, 6, 3], [32, 4, 2]]
  # The three rows and columns that these leave unread lie beyond the wall and the paddle.
  conv_padding: false
  min_pixel_std: 0.016
algo:
  lr_schedule: [[0, 1], [450000, 0.3]]
  entropy_schedule: [[100000, 1], [300000, 0.3]]
eval:
  # The greedy policy often wins by 18 while the sampled one has only just drawn level.
  deterministic: true
  min_train_return: -2
  every_steps: 20480
  episodes: 4
  # A policy that averages +15 can win four games in a row by 20.
  confirm_episodes: 16
  max_episode_steps: 2500
