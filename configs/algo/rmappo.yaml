# @package _global_
# MAPPO with a GRU in the actor and in the critic.
defaults:
  - /schema/MAPPOSettings@algo
  - _self_

policy:
  recurrent: gru
