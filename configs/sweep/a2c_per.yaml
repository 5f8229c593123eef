# A wandb sweep of A2C with prioritized replay on bridge.
program: voltrl
method: bayes
run_cap: 60
metric:
  name: eval/score
  goal: maximize
parameters:
  algo.lr:
    distribution: log_uniform_values
    min: 0.00010
    max: 0.003
  algo.entropy_weight:
    distribution: log_uniform_values
    min: 0.00100
    max: 0.1
  replay.alpha:
    values: [0.0, 0.4, 0.8]
  replay.ratio:
    values: [1, 2, 4]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=a2c_per
  - env=bridge
  - total_steps=2000000
  - logger=wandb
  - ${args_no_hyphens}
