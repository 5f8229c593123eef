# @package _global_
# SAC with SimBa's wide critics, large batches and an update per step, for a GPU.
defaults:
  - /schema/SACSettings@algo
  - _self_

algo:
  critic_form: simba
  critic_hidden: [512, 512]
  optimizer: adam
  lr: 0.0003
  temperature_lr: 0.001
  tau: 0.005
policy:
  hidden: [256, 256]
replay:
  batch_size: 256
  updates_per_step: 1.0
