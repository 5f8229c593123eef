# Any TorchRL environment, named by env.id.
defaults:
  - /schema/TorchRLSettings@_here_
