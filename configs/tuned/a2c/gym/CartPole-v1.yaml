total_steps: 100000
eval:
  every_steps: 25000
