"""Moved to `voltrl.envs.spaces`."""

from voltrl.envs.spaces import PaddedSequence as PaddedSequence
