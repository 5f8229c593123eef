# A Procgen game, named by env.id as EnvPool names it.
defaults:
  - /schema/ProcgenSettings@_here_
