# Any single-agent EnvPool task, named by env.id.
defaults:
  - /schema/EnvPoolSettings@_here_
