"""Recording a player's episodes as a Minari data set."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from tensordict import TensorDict

from voltrl.collectors.direct import DirectCollector
from voltrl.collectors.monitor import require_finite
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import AgentGroup
from voltrl.envs.making import make_env, sharing_if_needed
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import env_count, evaluation_mode, own_streams
from voltrl.evaluation.players import seated
from voltrl.settings import EnvSettings, EvalSettings, GymSettings, SetupError
from voltrl.utils.errors import missing_extra
from voltrl.utils.machine import one_torch_thread

try:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
except ModuleNotFoundError as error:
    raise missing_extra("Collecting a data set", "datasets") from error

_STEPS_BETWEEN_COUNTS = 32
# Minari measures its whole folder at every write, so small episodes are written together.
_BYTES_PER_WRITE = 2**26


def collect(
    player: Any, env: EnvSettings, seed: int, settings: EvalSettings, folder: Path
) -> list[float]:
    """Write `settings.episodes` episodes into a new folder, and return their returns."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SetupError(f"{folder} exists already. Name a new folder for the data set.")
    if folder.suffix.lower() in (".npz", ".h5", ".hdf5"):
        raise SetupError(
            f"A data set is written as a folder. Leave {folder.suffix} out of its name."
        )
    draft = folder.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.mkdir(parents=True)
        with own_streams(seed), one_torch_thread(), evaluation_mode(player):
            write = partial(_write, player, seed, settings, draft / "data", folder.resolve().name)
            returns = sharing_if_needed(env, write)
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Name another.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return returns


def _write(
    player: Any, seed: int, settings: EvalSettings, data: Path, name: str, env: EnvSettings
) -> list[float]:
    # These are seeds of training, so that a policy is never evaluated on what it has learned from.
    seeds = env_seeds(seed, Purpose.TRAINING, 0, env_count(settings.episodes, env.num_envs))
    with closing(made := make_env(env, seeds)):
        made.use_global_state(central=False)
        if not made.env_spec.has_one_agent or made.env_spec.shared is not None:
            raise SetupError(
                "A data set holds one agent's steps. Choose an environment of one agent."
            )
        made.time_limit = min(made.time_limit or np.inf, settings.max_episode_steps)  # type: ignore[assignment]
        ((key, group),) = made.env_spec.groups.items()
        shown = (_plain(group.observation), group.action, _spec_of(env))
        storage = MinariStorage.new(data, *shown, jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "-", name) + "-v0" * (not re.search(r"-v\d+$", name))
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        returns, waiting, size = [], [], 0
        for steps in _episodes(made, player, seeds, settings):
            returns.append(float(steps["next", key, "reward"].sum()))
            waiting.append(_as_minari(group, steps[key][:, 0], steps["next", key][:, 0]))
            if (size := size + steps.bytes()) > _BYTES_PER_WRITE:
                storage.update_episodes(waiting)
                waiting, size = [], 0
        storage.update_episodes(waiting)
    return returns


def _episodes(
    env: BatchedEnv, player: Any, seeds: list[int], settings: EvalSettings
) -> Iterator[TensorDict]:
    """Whole episodes. Each environment has a fixed share, or the short ones would be too many."""
    (name,), count = env.env_spec.groups, env.num_envs
    owed = [len(range(index, settings.episodes, count)) for index in range(count)]
    acting = seated(player, env, seeds[0], bool(settings.deterministic))
    collector = DirectCollector(env, acting, _STEPS_BETWEEN_COUNTS)
    begun: list[list[TensorDict]] = [[] for _ in owed]
    while any(owed):
        require_finite(
            rollout := collector.rollout().cpu(), env.env_spec.groups, seeds, "evaluation"
        )
        for index, own in enumerate(rollout):
            first = 0
            for end in (own["next", "done"].nonzero()[:, 0] + 1).tolist()[: owed[index]]:
                yield _known(torch.cat([*begun[index], own[first:end]]), name)
                begun[index], first, owed[index] = [], end, owed[index] - 1
            begun[index] += [own[first:]] * bool(owed[index] and first < len(own))
    collector.shutdown(close_env=False)


def _known(steps: TensorDict, name: str) -> TensorDict:
    """An episode without the steps that only reset it, or whose outcome was not shown."""
    after, everyone = steps["next", name], torch.ones(len(steps), 1, dtype=torch.bool)
    is_blind = after.get("blind", ~everyone) & after["truncated"] & ~after["terminated"]
    return steps[(steps[name].get("active_mask", everyone) & ~is_blind)[:, 0]]


def _as_minari(group: AgentGroup, now: TensorDict, after: TensorDict) -> Any:
    shown = ("observation", *["action_mask"] * group.masked)
    seen: Any = torch.cat([now.select(*shown), after[-1:].select(*shown)])
    terminated = after["terminated"].numpy()
    return EpisodeBuffer(
        observations=spaces.as_raw(group.observation, seen["observation"]),
        actions=spaces.as_raw(group.action, now["action"]),
        rewards=after["reward"].numpy(),
        terminations=terminated,
        truncations=(np.arange(len(now)) == len(now) - 1) & ~terminated,
        infos={"action_mask": seen["action_mask"].numpy()} if group.masked else {},
    )


def _plain(space: Space) -> Space:
    """The space with a Box for each Sequence and Text, which are stored as voltrl encodes them."""
    if isinstance(space, Dict):
        return Dict({key: _plain(entry) for key, entry in space.items()})
    if isinstance(space, Tuple):
        return Tuple(map(_plain, space))
    is_encoded = isinstance(space, spaces.Encoded)
    return Box(space.low, space.high, dtype=space.dtype) if is_encoded else space  # type: ignore[attr-defined,arg-type]


def _spec_of(env: EnvSettings) -> Any:
    """Gymnasium's record of the environment, if that alone makes it again."""
    if not isinstance(env, GymSettings):
        return None
    is_changed = env.kwargs or env.wrappers or env.max_episode_steps or env.action_repeat > 1
    spec = None if is_changed or env.critic_only else gymnasium.registry.get(env.id)
    return spec if spec and isinstance(spec.entry_point, str) else None
