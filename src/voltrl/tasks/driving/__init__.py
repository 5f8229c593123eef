"""Multi-agent driving under the rules of Nocturne (Vinitsky et al. 2022, arXiv:2206.09889).

Units are metres, seconds and radians, and angles grow anticlockwise from +x.
"""

from importlib.util import find_spec

from voltrl.settings.checks import missing_extra

if find_spec("numba") is None or find_spec("PIL") is None:
    raise missing_extra("env=driving", "driving")

from voltrl.tasks.driving.env import DrivingEnv

__all__ = ["DrivingEnv"]
