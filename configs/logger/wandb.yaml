# Also wandb, offline unless logger.online=true.
kind: wandb
