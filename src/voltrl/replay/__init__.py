"""Replay: one TorchRL buffer that samples windows of steps, and the learners' views of it.

From the bottom up: `ring` holds rows; `windows` translates them for TorchRL; `storage` and
`samplers` make a TorchRL buffer; `transitions` and `sequences` store rollouts in it and draw a
learner's batches; and `user_buffers` does the same with a TorchRL buffer that the user brings,
which `torchrl_buffers` saves.
"""
