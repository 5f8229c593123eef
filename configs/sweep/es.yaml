# A wandb sweep over the learning rate, the noise and the batch size. The grid has 180 points.
program: voltrl
method: grid
metric:
  name: eval/score
  goal: maximize
parameters:
  algo.lr:
    values: [0.005, 0.01, 0.025, 0.05, 0.075, 0.1]
  algo.sigma:
    values: [0.005, 0.01, 0.025, 0.05, 0.075, 0.1]
  # Even, since probes come in pairs.
  algo.batch_size:
    values: [10, 24, 50, 76, 100]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - algo=es
  - env=walker2d
  # The tuned number is too many for the smallest batches.
  - algo.top_k=null
  - logger=wandb
  - ${args_no_hyphens}
