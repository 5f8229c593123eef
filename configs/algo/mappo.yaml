# PPO with one actor per group of like agents, and a critic that sees them all.
defaults:
  - /schema/MAPPOSettings@_here_
