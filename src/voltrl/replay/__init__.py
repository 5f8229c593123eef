"""Replay: one TorchRL buffer that samples windows of steps, and the learners' views of it.

From the bottom up: `ring` holds rows; `storage`, `samplers` and `window_buffer` make a TorchRL
buffer of it; `transitions` and `sequences` store rollouts in that and draw a learner's batches; and
`user_buffers` does the same with a TorchRL buffer that the user brings.
"""
