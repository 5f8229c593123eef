"""Pictures from outside libraries."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from voltrl.settings import SetupError


def checked_picture(name: str, render: Callable[[], Any]) -> np.ndarray:
    """What an environment's `render` gives, as RGB bytes [height, width, 3]."""
    try:
        frame = np.asarray(render())
    except NotImplementedError:
        frame = np.empty(0)
    except gymnasium.error.DependencyNotInstalled as error:
        raise SetupError(f"{name} cannot draw itself: {error}") from error
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise SetupError(
            f"{name} draws no picture. Under render_mode='rgb_array', its render() must return "
            "bytes of shape [height, width, 3]."
        )
    return frame[..., :3].astype(np.uint8)
