# Any VMAS scenario, named by env.id.
defaults:
  - /schema/VmasSettings@_here_
