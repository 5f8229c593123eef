# A wandb sweep of MAPPO on generated driving scenes.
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
  algo.clip:
    values: [0.1, 0.2, 0.3]
  algo.epochs:
    values: [2, 5, 10]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=mappo
  - env=driving
  - total_steps=250000
  - logger=wandb
  - ${args_no_hyphens}
