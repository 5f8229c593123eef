"""Settings of each kind of environment."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np

from voltrl.settings.checks import SetupError, require_range
from voltrl.settings.classes import class_path
from voltrl.settings.making import Wrappers, read_wrappers, unless_an_environment, wrapper_paths

# Given `dict[str, Any]`, jsonargparse would read "007" as 7 and build any class that a value names.
Arguments = dict

_SCALARS = (str, int, float, bool, type(None))


@dataclass
class EnvSettings:
    """What every environment is given."""

    adapter: ClassVar[str]
    """Import path of the `BatchedEnv` that these settings make."""
    family: ClassVar[str]
    """The name under which tuned settings for this kind of environment are kept."""
    scripts: ClassVar[tuple[str, ...]] = ()
    """The names of the scripted players that come with it."""
    closing_commands: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """voltrl commands that the command line runs on the folder of a run that has just finished."""

    id: str = ""
    """The environment's name in its library."""
    num_envs: int = 8
    """Environments per rank, shared out among its workers."""
    max_episode_steps: int | None = None
    """Truncate episodes after this many steps; null keeps the environment's own limit."""
    render: bool = False
    """Make the environment ready to draw itself. Recording sets this for its own copy."""

    def __post_init__(self) -> None:
        require_range("env.", self, "num_envs", "max_episode_steps", at_least=1)

    def held_out(self) -> Self:
        """These settings with whatever data is set aside for evaluation in place of training's."""
        return self

    def evaluations(self) -> list[Self]:
        """The environments of one evaluation. Later ones add the metrics that the first lacks."""
        return [self.held_out()]

    def user_code(self) -> list[str]:
        """What these settings import, besides whatever makes the environment."""
        return []

    def id_module(self) -> str | None:
        """The module that making the environment imports, unless `user_code` has it already."""
        return None

    def _require_id(self, example: str) -> None:
        if not self.id:
            raise SetupError(f"env={self.family} needs a name. Add one, as in env.id={example}.")


@dataclass
class GymSettings(EnvSettings):
    """Any Gymnasium environment.

    An id such as `my_module:MyEnv-v0` imports the module first. `my_module:MyEnv` is a class or a
    function that makes one, and needs no registering.
    """

    adapter = "voltrl.envs.gym.GymEnv"
    family = "gym"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for `gymnasium.make`."""
    wrappers: Wrappers = field(default_factory=list)
    """Innermost first. Each is an import path, or {path: IMPORT_PATH, ARGUMENT: VALUE, ...}."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_id("CartPole-v1")
        read_wrappers(self.wrappers)

    def user_code(self) -> list[str]:
        maker = unless_an_environment(self.id) if self.id_module() else []
        return [*maker, *wrapper_paths(self.wrappers)]

    def id_module(self) -> str | None:
        return self.id.partition(":")[0] if ":" in self.id else None


@dataclass
class MujocoSettings(GymSettings):
    """One of Gymnasium's MuJoCo tasks, such as `Hopper-v5`."""

    adapter = "voltrl.envs.mujoco.MujocoEnv"
    family = "mujoco"

    def __post_init__(self) -> None:
        self._require_id("Hopper-v5")
        super().__post_init__()


@dataclass
class AtariSettings(EnvSettings):
    """An Atari game, as stacks of grey frames. The id is the ROM's name, such as `ms_pacman`."""

    adapter = "voltrl.envs.atari.AtariEnv"
    family = "atari"

    frame_skip: int = 4
    """Emulator frames per step."""
    frame_stack: int = 4
    """Latest frames that make one observation."""
    frame_size: int = 84
    """Height and width of a frame, in pixels."""
    crop_top: int = 0
    """Lines of the screen's 210 that frames leave out at the top, where most games show a score."""
    crop_bottom: int = 0
    """Likewise at the bottom."""
    noop_max: int = 30
    """An episode starts after a random number of idle frames, up to this many."""
    sticky_actions: float = 0.0
    """Chance that the emulator repeats the previous action; 0.25 is the usual choice."""
    fire_on_reset: bool = True
    """Press FIRE when an episode starts, for games that wait for it."""
    full_action_space: bool = False
    """Offer all 18 actions, not only those that the game uses."""
    terminal_on_life_loss: bool = False
    """Let the learner treat a lost life as an ending. Returns still cover the whole game."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_id("breakout")
        require_range("env.", self, "frame_skip", "frame_stack", "frame_size", at_least=1)
        require_range("env.", self, "noop_max", at_least=0)
        require_range("env.", self, "crop_top", "crop_bottom", at_least=0, at_most=100)
        require_range("env.", self, "sticky_actions", at_least=0, at_most=1)


@dataclass
class EnvPoolSettings(EnvSettings):
    """A single-agent task of EnvPool."""

    adapter = "voltrl.envs.envpool.EnvPoolEnv"
    family = "envpool"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for `envpool.make`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_id("CartPole-v1")


@dataclass
class ProcgenSettings(EnvPoolSettings):
    """A Procgen game. The id is EnvPool's, such as `StarpilotHard-v0`."""

    adapter = "voltrl.envs.procgen.ProcgenEnv"
    family = "procgen"

    id: str = "CoinrunEasy-v0"
    num_levels: int = 500
    """How many levels there are, in training and in evaluation alike; 0 is no limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("env.", self, "num_levels", at_least=0)


@dataclass
class VmasSettings(EnvSettings):
    """A VMAS scenario: the name of one of its own, or `my_module:MyScenario`."""

    adapter = "voltrl.envs.vmas.VmasEnv"
    family = "vmas"

    num_envs: int = 128
    max_episode_steps: int | None = 100
    """Truncate episodes after this many steps. VMAS has no limit of its own."""
    continuous_actions: bool = True
    """Otherwise each agent chooses among a few fixed forces."""
    kwargs: Arguments = field(default_factory=dict)
    """Arguments for the scenario."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_id("navigation")
        if "max_steps" in self.kwargs:
            raise SetupError(
                "Under env.kwargs.max_steps, VMAS reports time-outs as terminations. "
                f"Set env.max_episode_steps={self.kwargs['max_steps']} instead."
            )

    def user_code(self) -> list[str]:
        return [self.id] if ":" in self.id else []


@dataclass
class TorchRLSettings(EnvSettings):
    """A TorchRL environment. The id is `my_module:make`, a class or a function that makes one.

    If that takes `num_envs`, it is called once and must give a batch of that size.
    """

    adapter = "voltrl.envs.torchrl.TorchRLEnv"
    family = "torchrl"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for making it."""
    wrappers: Wrappers = field(default_factory=list)
    """TorchRL's transforms, written as Gymnasium's wrappers are."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_id("my_module:MyEnv")
        read_wrappers(self.wrappers)

    def user_code(self) -> list[str]:
        return [self.id, *wrapper_paths(self.wrappers)]


def wrong_arguments(env: EnvSettings, cause: str) -> SetupError:
    fix = "Set its arguments as +env.kwargs.NAME=VALUE."
    if env.render and "render_mode" in cause:
        fix = "It can be recorded only if it takes render_mode='rgb_array'."
    return SetupError(f"env.id={env.id}: {cause}. {fix}")


def env_to_plain(env: EnvSettings) -> dict[str, Any]:
    """The settings as a checkpoint stores them.

    Arguments that are not plain data would make the whole file unsafe to load. They are stored
    as null, and named under `lost`.
    """
    values = {setting.name: getattr(env, setting.name) for setting in fields(env)}
    lost: list[str] = []

    def plain(value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is dict and all(type(key) in _SCALARS for key in value):
            return {key: plain(entry, f"{name}.{key}") for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)(plain(entry, name) for entry in value)
        if type(value) in _SCALARS:
            return value
        lost.append(name)
        return None

    return {"class_path": class_path(type(env)), "init_args": plain(values, "env"), "lost": lost}
