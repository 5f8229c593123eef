# Any of Gymnasium's MuJoCo tasks, named by env.id.
defaults:
  - /schema/MujocoSettings@_here_
