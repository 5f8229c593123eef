"""voltrl's own batched simulators, each with its readers, metrics and pictures."""
