"""Making a Gymnasium environment, and holding it to Gymnasium's rules."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import getattr_static
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.envs import registration
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from voltrl.envs import adapting, spaces
from voltrl.envs.encoded import learnable
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.envs.layers import layers, refuse_running_statistics, replace_time_limits
from voltrl.envs.placing import device_argument, takes
from voltrl.envs.streams import reseed
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.errors import suggest
from voltrl.utils.imports import GIVEN, factories, find_object, import_object, is_object

# Packages that register ids as they are imported, by how those ids begin.
_REGISTERING = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


def make_gym(settings: GymSettings, seed: int, count: int = 1) -> Any:
    """One environment; or a vector environment, of `count` if it can be told how many."""
    maker = _maker(settings.id)
    settings = adapting.for_one_copy(settings, maker, seed)
    arguments = {"max_episode_steps": settings.max_episode_steps, **settings.kwargs}
    if settings.render:
        arguments["render_mode"] = "rgb_array"
    try:
        with adapting.checking_kwargs(settings):
            if callable(maker):
                env = _call(settings, maker, dict(arguments), count)
            else:
                # Its checker's assertions would come before our own messages.
                env = gymnasium.make(maker, **{"disable_env_checker": True} | arguments)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\n"
            "For an environment of your own, name its class, or the module that registers it: "
            "env.id=my_module:MyEnv or env.id=my_module:MyEnv-v0."
        ) from error
    except (gymnasium.error.Error, ImportError) as error:
        raise SetupError(
            f"env.id={settings.id}: {error}\nCheck the spelling, and install what it needs."
        ) from error
    except TypeError as error:
        if "must inherit" in str(error) or "Gym is incompatible" in str(error):
            raise _not_gymnasiums(settings.id) from error
        raise
    if (limit := arguments["max_episode_steps"]) not in (None, -1):
        replace_time_limits(env, limit)
    for wrapper in factories("env.wrappers", settings.wrappers):
        env = wrapper(env)
    refuse_running_statistics(env)
    return env


def takes_num_envs(maker: Any) -> bool:
    if isinstance(maker, type) and issubclass(maker, gymnasium.Env) and not is_vector(maker):
        return False
    return takes(maker, "num_envs")


def makes_batches(settings: GymSettings) -> bool:
    maker = _maker(settings.id)
    return callable(maker) and takes_num_envs(maker) and "num_envs" not in settings.kwargs


def is_vector(env: Any) -> bool:
    """Isaac Lab's say so, and derive from `gymnasium.Env` all the same."""
    inner = env.unwrapped if isinstance(env, gymnasium.Env) else env
    return isinstance(env, VectorEnv) or getattr_static(inner, "is_vector_env", False) is True


def _maker(name: str) -> Any:
    if name in GIVEN or is_object(name):
        return import_object(name, "env.id=")
    for start, package in _REGISTERING.items():
        if name.startswith(start):
            with suppress(ImportError):
                import_module(package)
    maker = find_object(name) if ":" in name else None
    return maker if callable(maker) else name


def _call(settings: GymSettings, maker: Any, arguments: dict[str, Any], count: int) -> Any:
    """`gymnasium.make` would refuse a vector environment."""
    limit = arguments.pop("max_episode_steps")
    if "max_episode_steps" in settings.kwargs and takes(maker, "max_episode_steps"):
        arguments["max_episode_steps"] = limit
    arguments.pop("disable_env_checker", None)
    size = {"num_envs": count} if takes_num_envs(maker) else {}
    env = maker(**size | device_argument(maker) | arguments)
    if is_vector(env):
        return env
    if not isinstance(env, gymnasium.Env):
        raise _not_gymnasiums(settings.id)
    if env.unwrapped.spec is None:
        with suppress(gymnasium.error.Error):
            env.unwrapped.spec = registration.EnvSpec(settings.id.rpartition(":")[2], maker)
    return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)


def _not_gymnasiums(env_id: str) -> SetupError:
    return SetupError(
        f"env.id={env_id} is not a gymnasium.Env. Derive it from that, and not from old Gym's; "
        "or try env=pettingzoo or env=torchrl."
    )


def space_of(env_id: str, env: Any, name: str) -> Space:
    if not isinstance(space := getattr(env, name, None), Space):
        given = "none" if space is None else f"a {type(space).__module__}.{type(space).__name__}"
        raise SetupError(
            f"{env_id} needs an {name} from gymnasium.spaces, and has {given}. Set one."
        )
    return space


def single_spaces(env_id: str, vector: Any) -> tuple[Space, Space]:
    """Of the observation and the action of one of a vector environment's environments."""
    # A `gymnasium.Wrapper` does not pass these on.
    owner = vector if hasattr(vector, "single_action_space") else vector.unwrapped
    seen = space_of(env_id, owner, "single_observation_space")
    spaces.check_action_space(action := space_of(env_id, owner, "single_action_space"))
    return seen, action


def undeclared_mode(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} does not say when it resets an episode that has ended. Set its "
        "metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
    )


def mask_method(vector: Any) -> Callable[[], Any] | None:
    """What gives the masks of a whole vector environment, if it or its copies have a method."""
    for layer in layers(vector):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            has_one = layer.call("has_wrapper_attr", "action_masks")[0]
            return partial(layer.call, "action_masks") if has_one else None
        if getattr_static(layer, "action_masks", None):
            return layer.action_masks
    return None


def cannot_cut(env_id: str) -> SetupError:
    return SetupError(
        f"{env_id} cannot reset one environment by itself, so its episodes cannot be cut "
        "short. Give it a time limit of its own that is below eval.max_episode_steps, and leave "
        "env.max_episode_steps unset."
    )


def describe(
    settings: Any, observation: Space, action: Space, masked: bool, state: Space | None = None
) -> tuple[Space, EnvSpec]:
    """The space of whole observations, and a spec that keeps the critic's part from the actor."""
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
    """Also of a parallel PettingZoo environment, whose rules are the same."""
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


def mask_of(observation: Any, info: Mapping, observed: bool) -> Any:
    """From the info, or else from the observation if that is known to have one."""
    given = info.get("action_mask")
    return spaces.pick(observation, ("action_mask",)) if given is None and observed else given
