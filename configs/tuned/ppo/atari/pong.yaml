total_steps: 1000000
# A point above the usual mark of 18, since the evaluation that stops a run tends to be a lucky one.
stop_at_score: 19
env:
  frame_size: 42
policy:
  conv: [[32, 6, 3], [32, 4, 2]]
  min_pixel_std: 0.016
algo:
  lr_schedule: [[0, 1], [340000, 0.2]]
eval:
  every_steps: 16384
  min_train_return: 0
  episodes: 8
  max_episode_steps: 3000
