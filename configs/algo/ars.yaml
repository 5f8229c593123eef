# @package _global_
# Augmented random search, with a linear policy.
defaults:
  - /schema/ARSSettings@algo
  - _self_

policy:
  hidden: []
