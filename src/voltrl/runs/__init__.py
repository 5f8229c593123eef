"""The run folder, the Trainer's callbacks and loggers, the registry, and comparing runs."""
