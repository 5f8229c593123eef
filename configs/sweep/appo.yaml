# A wandb sweep of APPO on Pong, at equal steps.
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
    max: 0.03
  algo.gae_lambda:
    values: [0.8, 0.9, 0.95]
  algo.epochs:
    values: [2, 3, 4]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=appo
  - env=pong
  - total_steps=300000
  - stop_at_score=null
  - logger=wandb
  - ${args_no_hyphens}
