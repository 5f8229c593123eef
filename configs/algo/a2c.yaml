# @package _global_
# Advantage actor-critic: one gradient step on each rollout, which the learner collects itself.
defaults:
  - /schema/A2CSettings@algo
  - _self_

workers: 0
