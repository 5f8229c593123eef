# Any Atari game, named by env.id.
defaults:
  - /schema/AtariSettings@_here_
