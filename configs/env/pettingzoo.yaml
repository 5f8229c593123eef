# Any PettingZoo environment, named by env.id.
defaults:
  - /schema/PettingZooSettings@_here_
