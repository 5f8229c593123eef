# Two-player Atari Pong, with one policy on both sides.
defaults:
  - /schema/PongDuelSettings@_here_
