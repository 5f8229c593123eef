"""Hydra's and jsonargparse's errors, cut down to the cause and the fix."""

import re

from voltrl.settings.checks import SetupError, suggest


def explain_hydra(error: Exception, arguments: list[str]) -> SetupError:
    return SetupError(repr(error))
