"""The maths of the algorithms, as pure functions on plain tensors."""
