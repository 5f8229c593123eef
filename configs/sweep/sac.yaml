# A wandb sweep of SAC on HalfCheetah.
program: voltrl
method: bayes
run_cap: 40
metric:
  name: eval/score
  goal: maximize
parameters:
  algo.lr:
    distribution: log_uniform_values
    min: 0.00030
    max: 0.01
  algo.tau:
    distribution: log_uniform_values
    min: 0.00500
    max: 0.2
  algo.n_step:
    values: [1, 2, 3, 5]
  algo.target_entropy:
    values: [-1.0, -0.5, 0.0]
  replay.updates_per_step:
    values: [0.125, 0.25, 0.5]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=sac
  - env=halfcheetah
  - total_steps=100000
  - logger=wandb
  - ${args_no_hyphens}
