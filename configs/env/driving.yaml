# Multi-agent driving, on generated scenes or on the files of env.scenes.
defaults:
  - /schema/DrivingSettings@_here_
