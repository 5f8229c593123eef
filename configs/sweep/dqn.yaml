# A wandb sweep of DQN on CartPole.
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
    values: [1, 3, 5, 10]
  algo.epsilon_steps:
    values: [5000, 20000, 50000]
  replay.updates_per_step:
    values: [0.125, 0.25, 0.5]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=dqn
  - env=cartpole
  - total_steps=100000
  - logger=wandb
  - ${args_no_hyphens}
