# Every setting's default is in its settings class. Here are only the default groups.
defaults:
  - schema/run@_global_
  - algo: appo
  - env: pong
  - policy: null
  - logger: null
  - tuned: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# A run keeps its own folder, so Hydra is to write as little as it can.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: lightning_logs
    subdir: .
