total_steps: 800000
# A point above the usual mark of 18, since the evaluation that stops a run tends to be a lucky one.
stop_at_score: 19
eval:
  every_steps: 16384
  min_train_return: 0
  episodes: 8
  max_episode_steps: 3000
