# @package _global_
# Evolution strategies that never wait: finite differences with delayed returns.
defaults:
  - /schema/ESSettings@algo
