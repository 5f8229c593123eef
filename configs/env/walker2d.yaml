# Walk on two legs.
defaults:
  - mujoco
  - _self_

id: Walker2d-v5
