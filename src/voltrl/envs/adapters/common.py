"""What the adapters of outside libraries share."""

import inspect
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import is_dataclass
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict
from gymnasium.vector import VectorEnv
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import AGENTS, ROOT_KEYS, WEIGHT, AgentGroup, EnvSpec
from voltrl.envs.seeds import Purpose, own_arguments, purpose_of, reseed, reseed_makers
from voltrl.envs.spaces import learnable, to_tensors
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.devices import CPU, DEVICE_KEYS
from voltrl.utils.errors import suggest
from voltrl.utils.imports import checking_arguments
from voltrl.utils.memory import within_memory
from voltrl.utils.objects import innermost

Agent = TypeVar("Agent", bound=Hashable)
Start = TypeVar("Start")

# A group may not be named as a key at a step's root, a key that collectors treat apart, or a key
# that TorchRL's specs refuse.
_NO_GROUP_NAMES = {
    *ROOT_KEYS,
    *DEVICE_KEYS,
    *("", "shape", "device", "dtype", "space", "finite", "_reset"),
}
# A context variable and no argument, since users' adapters take only settings and seeds.
_WANTED: ContextVar[torch.device | None] = ContextVar("wanted_device", default=None)


# Making an outside environment


def for_one_copy(settings: Any, maker: Any, seed: int) -> Any:
    """The settings for making one copy, whose arguments have their own seeded generators."""
    own = copy(settings)
    own.kwargs, own.wrappers = own_arguments(settings.kwargs), own_arguments(settings.wrappers)
    # A probe's seed is arbitrary, so it must not decide the layout of a probe that is then kept as
    # the only instance.
    if purpose_of(seed) != Purpose.PROBE:
        reseed_makers([maker, own.wrappers], own.kwargs, seed)
    return own


def checking_kwargs(env: EnvSettings) -> AbstractContextManager[None]:
    """A context for making an environment, which explains an argument that it does not take."""
    fix = "Set its arguments as env.kwargs.NAME=VALUE."
    if env.render:
        fix = "It can be recorded only if it takes render_mode='rgb_array'."
    return checking_arguments(f"env.id={env.id}", fix)


class OneInstanceOnly(SetupError):
    """A second copy of an environment could not be made while the first was open."""


def make_copies(
    settings: EnvSettings,
    seeds: Sequence[int],
    make: Callable[[int], Any],
    reset: Callable[[Any, int], Start],
) -> tuple[list[Any], list[Start]]:
    """Make and reset one environment for each seed. Returns them, and what the resets gave."""
    envs: list[Any] = []
    starts: list[Start] = []
    fix = "If it allows only one instance, set env.num_envs=1."
    with ExitStack() as on_failure:
        for seed in within_memory(seeds, settings):
            try:
                envs.append(env := make(seed))
                if len(envs) == 2 and innermost(env) is innermost(envs[0]):
                    raise OneInstanceOnly(
                        f"{settings.id} gives the same object each time. Make new ones. {fix}"
                    )
                on_failure.callback(close, env)
                starts.append(reset(env, seed))
            except Exception as error:
                if len(starts) != 1 or isinstance(error, SetupError | MemoryError):
                    raise
                raise OneInstanceOnly(
                    f"A second copy of {settings.id} failed with {error!r}. {fix}"
                ) from error
        on_failure.pop_all()
    return envs, starts


WAITING: dict[Any, tuple[dict[str, Any], Any]] = {}
"""For a function, its arguments and the environment that it gave when its kind was looked for.
The next call with those arguments takes that one, since the simulator may allow no second.
"""


def call_maker(maker: Any, arguments: dict[str, Any]) -> Any:
    """The environment that is `WAITING` for this call, or else a new one."""
    # Some makers cannot be hashed, and none of those is ever waiting.
    if maker in list(WAITING):
        made_with, env = WAITING.pop(maker)
        if repr(made_with) == repr(arguments):
            return env
        close(env)
    return maker(**arguments)


def close(env: Any) -> None:
    """Close an environment unless it is closed, as TorchRL's are before they have been started."""
    if not getattr(env, "is_closed", False):
        env.close()


def takes_num_envs(maker: Any) -> bool:
    """Whether a class or function makes a batch whose size is its argument `num_envs`."""
    if isinstance(maker, type) and issubclass(maker, gymnasium.Env) and not is_vector(maker):
        return False
    return takes(maker, "num_envs")


def is_vector(env: Any) -> bool:
    """Whether an environment is a vector. Isaac Lab's are, despite their base class."""
    inner = env.unwrapped if isinstance(env, gymnasium.Env) else env
    return (
        isinstance(env, VectorEnv) or inspect.getattr_static(inner, "is_vector_env", False) is True
    )


@contextmanager
def placing(settings: EnvSettings, learner: torch.device) -> Iterator[None]:
    """Set the device that `wanted_device` gives while an environment is being made."""
    token = _WANTED.set({"auto": None, "cpu": CPU, "learner": learner}[settings.device])
    try:
        yield
    finally:
        _WANTED.reset(token)


def wanted_device() -> torch.device | None:
    """The device for the environment that is being made, or None if the simulator may choose."""
    return _WANTED.get()


def device_argument(maker: Any) -> dict[str, str]:
    """The `device` argument for a class or function, if it takes one and a device is wanted."""
    device = wanted_device()
    return {"device": str(device)} if device is not None and takes(maker, "device") else {}


def takes(maker: Any, name: str) -> bool:
    """Whether a class or function has a parameter of this name."""
    # TorchRL's metaclass hides the signature of a class.
    called = getattr(maker, "__init__") if isinstance(maker, type) else maker  # noqa: B009
    with suppress(ValueError):
        return name in inspect.signature(called).parameters
    return False


# Gymnasium's interface, which several libraries follow


def describe(
    settings: Any, observation: Space, action: Space, masked: bool, state: Space | None = None
) -> tuple[Space, EnvSpec]:
    """The spec of a single agent, and the space of its observations with any `critic_only` part."""
    spaces.check_action_space(action)
    whole = seen = learnable(observation, settings.max_items)
    entries = spaces.children(whole) or {}
    options = sum(spaces.choice_counts(action))
    unused = "action_mask" in entries and options and not masked
    if unused and getattr(settings, "obey_observed_mask", False):
        raise SetupError(
            f"The action_mask that {settings.id} shows needs {options} flags, one for each option. "
            "Correct it; or set env.obey_observed_mask=false, if any action may be taken."
        )
    state = None if state is None else learnable(state, settings.max_items)
    names = spaces.tensor_keys(observation.spaces if isinstance(observation, Dict) else ())
    if hidden := [names.get(key, str(key)) for key in getattr(settings, "critic_only", ())]:
        if unknown := sorted({*hidden} - entries.keys()):
            hint = suggest(unknown[0], entries) if entries else "Make the observation a Dict."
            raise SetupError(f"env.critic_only has {unknown[0]}, which is not observed. {hint}")
        if not entries.keys() - {*hidden}:
            raise SetupError("env.critic_only leaves the actor nothing to see. Drop a key from it.")
        seen = Dict([pair for pair in entries.items() if pair[0] not in hidden])
        state = Dict([pair for pair in entries.items() if pair[0] in hidden])
    return whole, EnvSpec({AGENTS: AgentGroup(seen, action, masked=masked)}, state=state)


def reset(env_id: str, env: Any, **options: Any) -> tuple[Any, Mapping]:
    """Reset a Gymnasium or parallel PettingZoo environment, and check what it gives."""
    if "seed" in options:
        reseed(env, options["seed"])
    try:
        start = env.reset(**options)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" not in str(error):
            raise
        raise SetupError(
            f"{env_id}: {error}. Write it as reset(self, seed=None, options=None), and seed the "
            "random numbers there."
        ) from error
    if not (isinstance(start, tuple | list) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise SetupError(
            f"{env_id}'s reset must give two values, the observation and a dict of info, where old "
            "Gym's gave one. End it with: return observation, {}"
        )
    return start[0], start[1]


def broken_step(env_id: str, step: Any) -> SetupError:
    """The error for a step that did not give five values of the right kinds."""
    if not isinstance(step, tuple | list) or len(step) != 5:
        given = f"{len(step)} values" if isinstance(step, tuple | list) else type(step).__name__
        return SetupError(
            f"{env_id}'s step gave {given}. It must give five: observation, reward, "
            "terminated, truncated and info. Split old Gym's done into those two flags."
        )
    if not isinstance(step[4], Mapping):
        return SetupError(f"{env_id} gave {step[4]!r:.40} as its info. Give a dict, if only {{}}.")
    given = ", ".join(
        f"shape {tuple(part.shape)}" if isinstance(part, np.ndarray | Tensor) else f"{part!r:.40}"
        for part in step[1:4]
    )
    return SetupError(
        f"{env_id}'s step gave a reward and two flags of {given}. Give one number and two "
        "booleans; sum a reward that has several parts."
    )


def checked_frame(name: str, render: Callable[[], Any]) -> np.ndarray:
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


def single_agent_view(space: Space, observations: Any, num_envs: int) -> Tree:
    """A batch of one agent's observations, as `observe` returns it."""
    return {AGENTS: {"observation": to_tensors(space, observations, (num_envs, 1))}}


def single_agent_outcome(reward: Any, terminated: Any, truncated: Any) -> Tree:
    """A batch of one agent's rewards and endings, as `step_envs` returns it."""
    terminated, truncated = (np.array(f, bool).reshape(-1, 1) for f in (terminated, truncated))
    return {
        "done": torch.from_numpy((terminated | truncated)[:, 0]),
        AGENTS: {
            "reward": torch.from_numpy(np.array(reward, np.float32).reshape(-1, 1)),
            "terminated": torch.from_numpy(terminated),
            "truncated": torch.from_numpy(truncated),
        },
    }


# Groups of agents


def group_by_spaces(agents: Mapping[Agent, tuple[Space, Space]]) -> dict[str, list[Agent]]:
    """Group the agents whose observation and action spaces are equal, and name each group.

    `adversary_0` and `adversary_1` make `adversary`, and a lone group is called `agents`.
    """
    teams: list[list[Agent]] = []
    for agent, own in agents.items():
        team = next((team for team in teams if agents[team[0]] == own), None)
        if team is None:
            teams.append(team := [])
        team.append(agent)
    if len(teams) == 1:
        return {AGENTS: teams[0]}
    return dict(zip(group_names([_stem(team[0]) for team in teams]), teams, strict=True))


def group_names(wanted: list[str]) -> list[str]:
    """The wanted names, with `group_<n>` in place of any that is repeated or reserved."""
    names = []
    for index, name in enumerate(wanted):
        # The metric `return/weight` would be taken for the weight of the return.
        if name in _NO_GROUP_NAMES or wanted.count(name) > 1 or f"/{name}".endswith(WEIGHT):
            name = f"group_{index}"
            while name in wanted:
                name += "_"
        names.append(name)
    return names


def sides_of(team: list[Agent], everyone: Collection[Agent]) -> tuple[int, ...]:
    """The side, 0 or 1, of each agent in a team; or () if the game does not have two sides.

    A game has two sides if it has two agents, or two kinds of name.
    """
    kind = str if len(everyone) == 2 else _stem
    kinds = list(dict.fromkeys(map(kind, everyone)))
    return tuple(kinds.index(kind(agent)) for agent in team) if len(kinds) == 2 else ()


def _stem(agent: Hashable) -> str:
    """An agent's name without its number."""
    return re.sub(r"[_ -]?\d+$", "", str(agent))


def _as_gymnasiums(space: Any) -> Any:
    """mjlab describes its spaces with dataclasses of its own."""
    if not is_dataclass(space) or isinstance(space, Space):
        return space
    if "spaces" in (own := vars(space)):
        return Dict({key: _as_gymnasiums(part) for key, part in own["spaces"].items()})
    if not {"low", "high", "shape", "dtype"} <= own.keys():
        return space
    low, high = (np.full(own["shape"], own[end], own["dtype"]) for end in ("low", "high"))
    return Box(low, high, dtype=low.dtype.type)


def space_of(env_id: str, env: Any, name: str) -> Space:
    if not isinstance(space := _as_gymnasiums(getattr(env, name, None)), Space):
        given = "none" if space is None else f"a {type(space).__module__}.{type(space).__name__}"
        raise SetupError(
            f"{env_id} needs an {name} from gymnasium.spaces, and has {given}. Set one."
        )
    return space
