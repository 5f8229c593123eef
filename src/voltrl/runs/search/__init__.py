"""The search for better settings, on Optuna."""
