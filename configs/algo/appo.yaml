# PPO with acting and learning overlapped.
defaults:
  - /schema/APPOSettings@_here_
