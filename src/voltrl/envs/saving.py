"""The state of environments that are written in NumPy, in a form that is safe to load."""

import random
from typing import Any

import numpy as np
import torch

from voltrl.settings import SetupError

_ARRAY = "numpy"


def to_stored(value: Any) -> Any:
    """A copy, with tensors standing for arrays."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        raw = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
        return {_ARRAY: (raw, value.dtype.str, value.shape, isinstance(value, np.generic))}
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {"dict": [(to_stored(key), to_stored(entry)) for key, entry in value.items()]}
    if type(value) in (list, tuple, set):
        return {type(value).__name__: [to_stored(entry) for entry in value]}
    if type(value) in (str, bytes, int, float, bool, type(None)):
        return value
    raise SetupError(
        f"The environment's state holds a {type(value).__name__}, which a checkpoint cannot. Have "
        "its state_dict give only numbers, text, arrays, tensors, and lists and dicts of those."
    )


def from_stored(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == _ARRAY:
        raw, dtype, shape, is_scalar = content
        array = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    if kind == "dict":
        return {from_stored(key): from_stored(entry) for key, entry in content}
    return {"list": list, "tuple": tuple, "set": set}[kind](map(from_stored, content))


def offers_state(env: object) -> bool:
    return hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict")


class GlobalStreams:
    """The random streams that an environment may draw from instead of one of its own."""

    def state_dict(self) -> dict[str, Any]:
        numpy = to_stored(np.random.get_state(legacy=False))
        return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(from_stored(state["numpy"]))
        torch.set_rng_state(state["torch"].cpu())
