# A wandb sweep of A2C on RICE-N.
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
    max: 0.01
  algo.entropy_weight:
    distribution: log_uniform_values
    min: 0.00010
    max: 0.03
  algo.gamma:
    values: [0.9, 0.99, 1.0]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=a2c
  - env=rice
  - logger=wandb
  - ${args_no_hyphens}
