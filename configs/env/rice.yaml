# The climate and trade game, in a synthetic world or in that of env.regions.
defaults:
  - /schema/RiceSettings@_here_
