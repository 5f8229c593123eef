# Hop on one leg.
defaults:
  - mujoco
  - _self_

id: Hopper-v5
