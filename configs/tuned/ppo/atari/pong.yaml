total_steps: 600000
stop_at_score: 18
