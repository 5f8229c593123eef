"""The run folder, and the Trainer's callbacks and loggers."""
