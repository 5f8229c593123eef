# Any PettingZoo parallel environment, named by env.id.
defaults:
  - /schema/PettingZooSettings@_here_
