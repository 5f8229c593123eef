# @package _global_
# Behaviour cloning of a teacher, who is named as a rival is. `auto` is the environment's own.
defaults:
  - /schema/BCSettings@algo
  - _self_

teacher: auto
