"""What LightningModules share: `Algorithm`, the training batch, optimisation and `Extension`."""
