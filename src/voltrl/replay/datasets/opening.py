"""From whatever `dataset=` is given to a `Recording`."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from voltrl.replay.datasets.files import h5_arrays, npz_arrays
from voltrl.replay.datasets.flat import FlatRecording
from voltrl.replay.datasets.recording import Recording
from voltrl.replay.windows import RESERVED
from voltrl.settings import SetupError

_READERS = {".npz": npz_arrays, ".h5": h5_arrays, ".hdf5": h5_arrays}
_KINDS = (
    "Give a Minari id or folder, or an .npz or .h5 file; in Python also a dict of arrays, a Minari "
    "data set or a TorchRL replay buffer."
)
# Each library has errors of its own for a file that is damaged.
_OF_DAMAGE = (OSError, ValueError, LookupError, AssertionError, EOFError, RecursionError)
# TorchRL's transforms add these to a step, and no policy is shown them later.
_BOOKKEEPING = ("step_count", "is_init", "episode_reward", "info")


@contextmanager
def opened(source: Any) -> Iterator[Recording]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if name is None:
        yield _of_object(source)
        return
    path = Path(name).expanduser()
    try:
        if path.is_dir() or (re.search(r"-v\d+$", name) and not path.exists()):
            yield _minari().open_minari(name)
        elif not path.is_file():
            raise SetupError(f"dataset={name}: there is no such file. {_KINDS}")
        elif (reader := _READERS.get(path.suffix.lower())) is None:
            raise SetupError(f"dataset={name} is another kind of file. {_KINDS}")
        else:
            with reader(path) as arrays:
                yield FlatRecording(name, arrays)
    except SetupError:
        raise
    except (*_OF_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise SetupError(f"dataset={name} cannot be read: {error!r:.150}. Restore it.") from error


def _of_object(source: Any) -> Recording:
    name = f"<{type(source).__name__}>"
    if isinstance(source, ReplayBuffer):
        return FlatRecording(name, _as_flat(source[:] if len(source) else None))
    if isinstance(source, TensorDictBase):
        return FlatRecording(name, _as_flat(source))
    if isinstance(source, Mapping):
        return FlatRecording(name, source)
    if hasattr(source, "iterate_episodes"):
        return _minari().MinariRecording(name, source)
    raise SetupError(f"dataset cannot be a {type(source).__name__}. {_KINDS}")


def _minari() -> Any:
    return import_module("voltrl.replay.datasets.minari_sets")


def _as_flat(steps: Any) -> dict[str, Any]:
    """TorchRL's steps under D4RL's keys."""
    if not (isinstance(steps, TensorDictBase) and "action" in steps and "next" in steps):
        raise SetupError('dataset needs TorchRL\'s steps, with "action" and "next". Store those.')
    now = steps.reshape(-1).filter_non_tensor_data().detach().cpu().numpy()
    after, action = now["next"], now["action"]
    shown = [key for key in after if key in now and key not in (*RESERVED, *_BOOKKEEPING)]
    # TorchRL's environments give a choice as one-hot by default.
    is_flags = getattr(action, "ndim", 0) == 2 and action.dtype.kind != "f" and action.shape[1] > 1
    is_one_hot = (
        is_flags and ((action == 1).sum(1) == 1).all() and ((action != 0).sum(1) == 1).all()
    )
    flat = {
        "actions": action.argmax(1) if is_one_hot else action,
        "rewards": after.get("reward"),
        "terminals": after.get("terminated"),
        "timeouts": after.get("done"),
    }
    for prefix, step in {"": now, "next_": after}.items():
        seen = step["observation"] if shown == ["observation"] else {k: step[k] for k in shown}
        flat |= {f"{prefix}observations": seen, f"{prefix}action_masks": step.get("action_mask")}
    return {key: array for key, array in flat.items() if array is not None}
