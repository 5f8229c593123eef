# A wandb sweep of behaviour cloning, from the rule-based bidder.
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
  algo.minibatch_size:
    values: [128, 256, 512]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=bc
  - env=bridge
  - logger=wandb
  - ${args_no_hyphens}
