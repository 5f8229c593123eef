env:
  # Episodes here differ much in length. With 48, results were two to seven updates old.
  num_envs: 16
algo:
  # Otherwise standing still is a good way to earn 1,000.
  alive_bonus: 1.0
  # One fall among good episodes would otherwise decide the update.
  shaping: rank
  top_k: null
