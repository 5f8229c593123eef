"""Every released name and stored key that has since changed. No other module uses the old ones."""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

MOVED_SETTINGS = {
    **dict.fromkeys(("APPOSettings", "MAPPOSettings"), "algorithms.ppo"),
    **dict.fromkeys(("A2CSettings", "A2CPERSettings"), "algorithms.a2c"),
    **dict.fromkeys(
        ("ESSettings", "OpenAIESSettings", "ARSSettings", "DFDSettings"), "algorithms.es"
    ),
    **{f"{name}Settings": f"algorithms.{name.lower()}" for name in ("BC", "SAC", "DQN")},
    **{f"{t}Settings": f"tasks.{t.lower()}" for t in ("Bridge", "Driving", "Maze", "Rice")},
}
"""`voltrl.settings` offers these too, and stored runs name them by that path."""

# For each class, the released names of its members. A method's are followed by brackets, which
# hold its released parameters if those have been renamed too.
_RENAMED = {
    "Reporting": {"report()": "log_metrics"},
    "GradientAlgorithm": {
        "experience()": "make_batches",
        "descend()": "optimize",
        "clipped_together()": "grad_clip_groups",
        "note(figures)": "record",
        "noted()": "pop_metrics",
        "estimate(group, now)": "compute_advantages",
        "standardized(advantage, group)": "normalize_advantages",
        "rescale_critic(group, target)": "update_value_norm",
        "decision_losses()": "compute_loss",
    },
    "TrainBatch": {
        "score_all()": "evaluate_actions",
        "score_whole()": "evaluate_with_grad",
        "seen": "observations",
    },
    "Trajectories": {"seen()": "observations", "rows": "steps", "world": "global_obs"},
    "EnvDataModule": {
        "bulky_state()": "replay_state",
        "load_bulky_state()": "load_replay_state",
        "layout": "env_spec",
        "hurry": "stop_requested",
    },
    "Policy": {"layout": "env_spec"},
    "Network": {"parts()": "parameter_groups"},
    "EnvSettings": {"held_out()": "for_eval"},
    "BatchedEnv": {
        "advance()": "step_envs",
        "restart()": "reset_envs",
        "picture()": "render",
        "release()": "close_envs",
        "serve_critic()": "use_global_state",
        "layout": "env_spec",
        "usual_rival": "default_opponent",
    },
}
_STORED_KEYS = {
    "raw_action": "choice",
    "rnn_state": "memory",
    "episode_start": "first",
    "state_index": "moment",
}
RELEASED_POLICY = {"conv_padding": False, "rescale_inputs": False}
"""How the weights in a checkpoint that lacks these settings were trained."""
_RELEASED_WITH_ADAM = {
    "optimizer": "adam",
    "lr": 3e-4,
    "lr_schedule": "constant",
    "critic_lr_factor": 1.0,
    "noise_correlation": 0.0,
    "bounds_weight": 0.0,
    "min_relative_advantage_std": 0.0,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy_weight": 0.0,
}
_IGNORED_OBSERVED_MASKS = ("GymSettings", "MujocoSettings", "EnvPoolSettings", "ProcgenSettings")
_OBSERVED_KEYS = {"acts": "active_mask", "clear_memory": "reset_rnn"}


def moved_settings(name: str) -> Any:
    if name not in MOVED_SETTINGS:
        raise AttributeError(f"module 'voltrl.settings' has no attribute {name!r}")
    return getattr(import_module(f"voltrl.{MOVED_SETTINGS[name]}"), name)


def stored_path(path: str) -> str:
    """A class's import path, as the files of a run have it."""
    name = path.rpartition(".")[2]
    home = "voltrl." if name in MOVED_SETTINGS else "voltrl.settings."
    return f"voltrl.settings.{name}" if path.startswith(home) else path


def released_env(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments under which the environment of a checkpoint of format 1 is as it was."""
    ours = stored["class_path"].startswith("voltrl.") and stored["class_path"].endswith(
        _IGNORED_OBSERVED_MASKS
    )
    return ({"obey_observed_mask": False} if ours else {}) | stored["init_args"]


def fuse_stored_adam(checkpoint: Mapping[str, Any]) -> None:
    """Under 16-mixed it was not fused, and an unfused step refuses what the scaler now hands it."""
    for state in checkpoint.get("optimizer_states", ()):
        for group in (group for group in state["param_groups"] if "fused" in group):
            group["fused"] = True


def with_stored_optimizer(algo: Any, stored: Mapping[str, Any]) -> Any:
    """Settings that can go on from a checkpoint which was made when Adam was their default."""
    then = _RELEASED_WITH_ADAM | stored.get("algo", {}).get("init_args", {})
    unset = {each.name for each in fields(algo) if getattr(algo, each.name) == each.default}
    if algo.optimizer == then["optimizer"]:
        return algo
    names = (unset | {"optimizer"}) & _RELEASED_WITH_ADAM.keys()
    return replace(algo, **{name: then[name] for name in names})


def stored_keys(steps: Mapping[str, Any]) -> dict[str, Any]:
    """The steps of trajectories, under the keys that they have in checkpoints and replay files."""
    return _renamed(steps, _STORED_KEYS)


def current_keys(steps: Mapping[str, Any]) -> dict[str, Any]:
    return _renamed(steps, {old: new for new, old in _STORED_KEYS.items()})


class KeepsReleasedNames:
    """A subclass may call a member by its released name, and override it by that name."""

    _renamed: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = cls.__name__ if cls.__module__.startswith("voltrl.") else ""
        cls._renamed = cls._renamed | _RENAMED.get(own, {})
        overridden = []
        for released, new in cls._renamed.items():
            old, is_method, parameters = released.rstrip(")").partition("(")
            members: Any = next((vars(b) for b in cls.__mro__ if {old, new} & vars(b).keys()), {})
            if not is_method and released in _RENAMED.get(own, {}):
                setattr(cls, old, _Alias(new))
            elif old in members and new not in members and not isinstance(members[old], _Alias):
                setattr(cls, new, members[old])
                overridden.append(f"{old} (now {new})")
            elif is_method and new in members and old not in members:
                # In each class, so that an override's call to `super()` does not come back to it.
                setattr(cls, old, _with_parameters(members[new], parameters))
        if overridden:
            text = f"{cls.__name__} overrides {', '.join(overridden)}. The old names keep working."
            warnings.warn(text, DeprecationWarning, stacklevel=2)
        _add_what_is_gone(cls, own)


class _Alias(property):
    def __init__(self, name: str) -> None:
        super().__init__(lambda obj: getattr(obj, name), lambda obj, x: setattr(obj, name, x))


def _with_parameters(method: Any, released: str) -> Any:
    if not released:
        return method
    signature = inspect.signature(method)
    first, *others = signature.parameters.values()
    today = dict(zip(released.split(", "), others, strict=False))

    @wraps(method)
    def old(*arguments: Any, **named: Any) -> Any:
        return method(*arguments, **_renamed(named, keywords))

    keywords = {name: p.name for name, p in today.items() if p.kind != p.VAR_KEYWORD}
    parameters = [first, *(parameter.replace(name=name) for name, parameter in today.items())]
    vars(old)["__signature__"] = signature.replace(parameters=parameters)
    return old


def _add_what_is_gone(cls: Any, own: str) -> None:
    if own == "TrainBatch":
        cls.rows = property(lambda batch: batch.steps.update(stored_keys(batch.steps)))
    elif own == "Network":
        cls.agents = property(lambda network: network.group.agents)
    elif own == "GradientAlgorithm":
        cls.descend_in_minibatches = _descend_in_minibatches
    elif hasattr(cls, "_loss") and "learn" not in vars(cls):
        if getattr(cls, "descend_in_minibatches", None) not in (None, _descend_in_minibatches):
            cls.learn = _learn_by_callback
    elif "advance" in vars(cls) and not own and hasattr(cls, "observe"):
        observe = cls.observe
        cls.observe = lambda env: {
            key: _renamed(part, _OBSERVED_KEYS) if key in env.env_spec.groups else part
            for key, part in observe(env).items()
        }


def _descend_in_minibatches(
    self: Any, groups: list[Any], size: int, epochs: int, summed_loss: Callable[..., Any]
) -> None:
    for _ in range(epochs):
        for minibatch in self.minibatches(groups, size):
            sums = [summed_loss(place, *part[1:]) for place, part in enumerate(minibatch.groups)]
            self.optimize(self.mean_loss(minibatch, sums))


def _learn_by_callback(self: Any, batches: list[Any]) -> None:
    """APPO's or BC's update, for a subclass that brings its own loop over minibatches."""
    bound = (partial(self._loss, self._targets(b)) for b in batches)
    losses = list(bound) if hasattr(self, "_targets") else [self._loss] * len(batches)
    size, epochs = self.algo.minibatch_size, getattr(self.algo, "epochs", 1)
    self.descend_in_minibatches(batches, size, epochs, lambda n, *part: losses[n](*part).sum())


def _renamed(entries: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in entries.items()}


def _from_env_spec(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    new = {"Layout": "EnvSpec", "Group": "AgentGroup"}.get(name, name)
    return getattr(import_module("voltrl.envs.env_spec"), new)


for _name, _find in {"settings.tasks": moved_settings, "envs.layout": _from_env_spec}.items():
    sys.modules[f"voltrl.{_name}"] = ModuleType(f"voltrl.{_name}")
    vars(sys.modules[f"voltrl.{_name}"])["__getattr__"] = _find
