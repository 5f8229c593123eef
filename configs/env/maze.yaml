# A maze in which following the reward leads into a trap.
defaults:
  - /schema/MazeSettings@_here_
