# A GPU takes no longer over a large minibatch than over a small one.
with_gpu:
  1:
    algo:
      minibatch_size: auto
with_env_on_gpu:
  total_steps: 10000000
  env:
    num_envs: 512
  rollout:
    steps: 32
