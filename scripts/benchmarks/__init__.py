"""The measurements of `benchmark.py`, one module per algorithm."""
