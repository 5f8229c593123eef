# Any Gymnasium environment, named by env.id.
defaults:
  - /schema/GymSettings@_here_
