# @package _global_
# A2C on prioritized replay of whole sequences, which workers collect meanwhile.
defaults:
  - /schema/A2CPERSettings@algo
  - /schema/ReplaySettings@replay
