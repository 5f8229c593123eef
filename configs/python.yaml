# What `voltrl.train` starts from. In Python, a run without workers is the one that surprises least.
defaults:
  - train
  - _self_
  - override algo: ppo
