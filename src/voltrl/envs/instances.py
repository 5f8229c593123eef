"""Moved to `voltrl.envs.making`."""

from voltrl.envs.making import (
    OneInstanceOnly as OneInstanceOnly,
    SingleInstance as SingleInstance,
    kept_instance as kept_instance,
)
