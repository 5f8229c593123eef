# @package _global_
# MAPPO with a critic that sees only what its agent sees.
defaults:
  - /schema/MAPPOSettings@algo
  - _self_

policy:
  critic: separate
