total_steps: 4000000
algo:
  # Otherwise standing still is a good way to earn 1,000.
  alive_bonus: 1.0
