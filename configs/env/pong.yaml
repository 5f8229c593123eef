# Atari Pong against the game's own opponent.
defaults:
  - atari
  - _self_

id: pong
