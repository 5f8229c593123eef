"""Moved."""

from voltrl.collectors.workers.stepper import Array, SharedArrays  # noqa: F401
