# Swim with three links.
defaults:
  - mujoco
  - _self_

id: Swimmer-v5
