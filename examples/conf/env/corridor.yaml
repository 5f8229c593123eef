defaults:
  - gym
  - _self_

id: own:Corridor
max_episode_steps: 50
kwargs:
  size: 8
wrappers:
  - path: gymnasium.wrappers.FrameStackObservation
    stack_size: 2
