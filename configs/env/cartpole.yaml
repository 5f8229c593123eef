# Balance a pole for 500 steps.
defaults:
  - gym
  - _self_

id: CartPole-v1
