# Run on two paws.
defaults:
  - mujoco
  - _self_

id: HalfCheetah-v5
