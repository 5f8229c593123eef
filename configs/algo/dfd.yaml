# @package _global_
# Delayed finite differences as their authors ran them, with a 64-64 MLP.
defaults:
  - /schema/DFDSettings@algo
  - _self_

policy:
  # Where theirs starts. Theirs also depends on the state.
  initial_std: 0.55
eval:
  deterministic: false
