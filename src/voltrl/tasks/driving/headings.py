"""Whether a scene's headings are in degrees or in radians, which no export says."""

import numpy as np

# In metres a second. The direction of a slower velocity is mostly noise.
_SPEED_WITH_A_COURSE = 1.0
_CLEAR_LEAD, _MOST_RADIANS, _NEGLIGIBLE = 0.02, 4 * np.pi, 0.01
# Real scenes are off by at most 0.15 in their own unit, and chance gives 0.79.
_WORST_FIT, _FEWEST_FOR_A_MISFIT = 0.5, 50


def in_radians(tracks: np.ndarray, courses: np.ndarray, from_gpudrive: bool) -> bool | None:
    """None if nothing settles it. The motion comes first, since GPUDrive has written both units."""
    verdicts = set()
    for errors in _errors(tracks, courses):
        as_radians, as_degrees = errors.mean(1) if errors.size else (0, 0)
        if abs(as_radians - as_degrees) > max(_CLEAR_LEAD, min(as_radians, as_degrees)):
            verdicts.add(bool(as_radians < as_degrees))
    if len(verdicts) == 1:
        return verdicts.pop()
    largest = np.abs(tracks[..., 2]).max()
    if largest > _MOST_RADIANS:
        return False
    if from_gpudrive:
        return True
    return False if largest < _NEGLIGIBLE else None


def fit_neither_unit(tracks: np.ndarray, courses: np.ndarray) -> bool:
    """As a compass's headings would, which grow clockwise from +y."""
    _, errors = _errors(tracks, courses)
    return errors.shape[1] >= _FEWEST_FOR_A_MISFIT and errors.mean(1).min() > _WORST_FIT


def _errors(tracks: np.ndarray, courses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The angles [radians or degrees, moving samples] between heading and course.

    The first are as they stand, and the second allow for vehicles that reverse.
    """
    moving = tracks[..., 3] > _SPEED_WITH_A_COURSE
    readings = tracks[..., 2][moving] * np.array([[1], [np.pi / 180]])
    errors = np.abs((readings - courses[moving] + np.pi) % (2 * np.pi) - np.pi)
    return errors, np.minimum(errors, np.pi - errors)
