# @package _global_
# Plain PPO: the learner collects each rollout itself, with its latest weights.
defaults:
  - /schema/APPOSettings@algo
  - _self_

workers: 0
