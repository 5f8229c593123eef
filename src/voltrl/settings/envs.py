"""Settings of each kind of environment."""

from dataclasses import KW_ONLY, dataclass, field, fields, replace
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np

from voltrl.settings.ranges import Fraction, NonNegativeInt, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import Entries, class_path, find_object, read_entries, untagged

# Given `dict[str, Any]`, jsonargparse would read "007" as 7 and build any class that a value names.
Arguments = dict

_SCALARS = (str, int, float, bool, type(None))
_ENV_CLASSES = {("gymnasium", "Env"), ("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv")}


@dataclass
class EnvSettings(Settings, prefix="env."):
    """What every environment is given."""

    adapter: ClassVar[str]
    """Import path of the `BatchedEnv` that these settings make."""
    family: ClassVar[str] = "own"
    """The name under which tuned settings for this kind of environment are kept."""
    example_id: ClassVar[str] = ""
    """If it needs an `id`, one to suggest."""
    extra: ClassVar[str | None] = None
    """The extra of voltrl that installs the libraries which the adapter imports."""
    scripts: ClassVar[tuple[str, ...]] = ()
    """The names of the scripted players that come with it. One that reads a file is listed as
    `name:FILE.suffix`, and is asked for with the file's path in that place.
    """
    closing_commands: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """voltrl commands that the command line runs on the folder of a run that has just finished."""
    space_settings: ClassVar[tuple[str, ...]] = ()
    """Those that change what a network is shown or may do, which its weights then depend on."""

    id: str = ""
    """The environment's name in its library."""
    num_envs: PositiveInt = 8
    """Environments per rank, shared out among its workers."""
    _: KW_ONLY
    max_episode_steps: PositiveInt | None = None
    """Truncate episodes after this many steps; null keeps the environment's own limit."""
    render: bool = False
    """Make the environment ready to draw itself. Recording sets this for its own copy."""
    score: str | None = None
    """The metric that ranks policies, such as info/is_success; null keeps the environment's own."""
    info_sums: list[str] = field(default_factory=list)
    """Keys of `info` to add up over an episode. Of the others, the last step's value is logged."""
    max_items: PositiveInt = 128
    """The most items that a Sequence in an observation may have."""
    single_instance: bool = False
    """A process may have only one, which training and evaluation then take turns in."""
    device: Literal["auto", "cpu", "learner"] = "auto"
    """Where a batched simulator of tensors runs. `auto` leaves that to the simulator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.example_id and not self.id:
            fix = f"Add one, as in env.id={self.example_id}."
            raise SetupError(f"env={self.family} needs a name. {fix}")

    def for_eval(self) -> Self:
        """These settings with whatever data is set aside for evaluation in place of training's."""
        return self

    def evaluations(self) -> list[Self]:
        """The environments of one evaluation. Later ones add the metrics that the first lacks."""
        return [self.for_eval()]

    def fingerprints(self) -> dict[str, str]:
        """A digest of the files that each setting names, by its key, such as `env.rival`.

        A run is not continued once one has changed, and a report keeps runs with other ones apart.
        """
        return {}

    def user_code(self) -> list[str]:
        """What these settings import, besides whatever makes the environment."""
        return []

    def id_module(self) -> str | None:
        """The module that making the environment imports, unless `user_code` has it already."""
        return None


@dataclass(kw_only=True)
class GymSettings(EnvSettings):
    """Any Gymnasium environment, named by env.id.

    An id such as `my_module:MyEnv-v0` imports the module first. `my_module:MyEnv` is a class or a
    function that makes one or a vector environment, and needs no registering.
    """

    adapter = "voltrl.envs.adapters.gym.GymEnv"
    family = "gym"
    example_id = "CartPole-v1"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for `gymnasium.make`."""
    wrappers: Entries = field(default_factory=list)
    """Innermost first. Each is an import path, or {path: IMPORT_PATH, ARGUMENT: VALUE, ...}."""
    critic_only: list[str] = field(default_factory=list)
    """Keys of a Dict observation that the critic sees and the actor does not."""
    obey_observed_mask: bool = True
    """Take the `action_mask` of a Dict observation for the mask, if it has a flag per option."""

    def user_code(self) -> list[str]:
        maker = unless_an_environment(self.id) if self.id_module() else []
        return [*maker, *wrapper_paths(self.wrappers)]

    def id_module(self) -> str | None:
        return self.id.partition(":")[0] if ":" in self.id else None


@dataclass
class MujocoSettings(GymSettings):
    """Any of Gymnasium's MuJoCo tasks, such as env.id=Hopper-v5."""

    adapter = "voltrl.envs.adapters.mujoco.MujocoEnv"
    family = "mujoco"
    example_id = "Hopper-v5"


@dataclass(kw_only=True)
class AtariSettings(EnvSettings):
    """Any Atari game, as stacks of grey frames. Name its ROM, as in env.id=ms_pacman."""

    adapter = "voltrl.envs.adapters.atari.AtariEnv"
    family = "atari"
    space_settings = ("frame_stack", "frame_size", "crop_top", "crop_bottom")
    example_id = "breakout"

    frame_skip: PositiveInt = 4
    """Emulator frames per step."""
    frame_stack: PositiveInt = 4
    """Latest frames that make one observation."""
    frame_size: PositiveInt = 84
    """Height and width of a frame, in pixels."""
    crop_top: Annotated[int, Range(at_least=0, at_most=100)] = 0
    """Lines of the screen's 210 that frames leave out at the top, where most games show a score."""
    crop_bottom: Annotated[int, Range(at_least=0, at_most=100)] = 0
    """Likewise at the bottom."""
    noop_max: NonNegativeInt = 30
    """An episode starts after a random number of idle frames, up to this many."""
    sticky_actions: Fraction = 0.0
    """Chance that the emulator repeats the previous action; 0.25 is the usual choice."""
    fire_on_reset: bool = True
    """Press FIRE when an episode starts, for games that wait for it."""
    full_action_space: bool = False
    """Offer all 18 actions, not only those that the game uses."""
    terminal_on_life_loss: bool = False
    """Let the learner treat a lost life as an ending. Returns still cover the whole game."""
    terminal_on_reward: bool = False
    """Likewise each point, for games such as Pong in which every rally starts afresh."""


@dataclass(kw_only=True)
class EnvPoolSettings(EnvSettings):
    """Any single-agent task of EnvPool, named by env.id."""

    adapter = "voltrl.envs.adapters.envpool.EnvPoolEnv"
    family = "envpool"
    example_id = "CartPole-v1"
    extra = "envpool"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for `envpool.make`."""
    obey_observed_mask: bool = True
    """Take the observation's `action_mask`, or the info's `legal_action_mask`, for the mask."""
    levels: Literal["training", "unseen"] = "training"
    """In a task that has `num_levels`: play those, or all the levels that come after them."""
    eval_levels: Literal["training", "unseen"] = "unseen"
    """What `levels` is in evaluation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if fixed := sorted({"seed", "env_seed"} & self.kwargs.keys()):
            raise SetupError(
                f"Under env.kwargs.{fixed[0]}, evaluation would repeat training's episodes. "
                "Set seed instead."
            )

    def for_eval(self) -> Self:
        limited = self.kwargs.get("num_levels", getattr(self, "num_levels", 0))
        return replace(self, levels=self.eval_levels) if limited else self


@dataclass
class ProcgenSettings(EnvPoolSettings):
    """A Procgen game, named as EnvPool names it, such as env.id=StarpilotHard-v0."""

    adapter = "voltrl.envs.adapters.envpool.ProcgenEnv"
    family = "procgen"

    id: str = "CoinrunEasy-v0"
    _: KW_ONLY
    num_levels: NonNegativeInt = 500
    """How many levels are trained on; 0 is no limit."""


@dataclass
class VmasSettings(EnvSettings):
    """Any VMAS scenario. env.id names one of its own, or my_module:MyScenario."""

    adapter = "voltrl.envs.adapters.vmas.VmasEnv"
    family = "vmas"
    example_id = "navigation"
    extra = "vmas"

    num_envs: int = 128
    _: KW_ONLY
    max_episode_steps: int | None = 100
    """Truncate episodes after this many steps. VMAS has no limit of its own."""
    continuous_actions: bool = True
    """Otherwise each agent chooses among a few fixed forces."""
    kwargs: Arguments = field(default_factory=dict)
    """Arguments for the scenario."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if "max_steps" in self.kwargs:
            raise SetupError(
                "Under env.kwargs.max_steps, VMAS reports time-outs as terminations. "
                f"Set env.max_episode_steps={self.kwargs['max_steps']} instead."
            )

    def user_code(self) -> list[str]:
        return [self.id] if ":" in self.id else []


@dataclass(kw_only=True)
class TorchRLSettings(EnvSettings):
    """Any TorchRL environment. env.id=my_module:make is a class or a function that makes one.

    If that takes `num_envs`, it is called once and must give a batch of that size.
    """

    adapter = "voltrl.envs.adapters.torchrl.TorchRLEnv"
    family = "torchrl"
    example_id = "my_module:MyEnv"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for making it."""
    wrappers: Entries = field(default_factory=list)
    """TorchRL's transforms, written as Gymnasium's wrappers are."""

    def user_code(self) -> list[str]:
        return [self.id, *wrapper_paths(self.wrappers)]


def wrapper_paths(given: Entries) -> list[str]:
    return [path for path, _ in read_entries("env.wrappers", given)]


def require_no_wrappers(trained_on: dict[str, Any] | None, policy: str) -> None:
    """For a policy that is about to act without wrappers, and is not said to do so on purpose."""
    if trained_on and (wrappers := trained_on["init_args"].get("wrappers")):
        names = ", ".join(map(untagged, wrapper_paths(wrappers)))
        raise SetupError(
            f"{policy} was trained behind the wrappers {names}, and this environment has none. "
            "Give them as env.wrappers, or set that to [] if the environment needs none."
        )


def unless_an_environment(env_id: str) -> list[str]:
    """The id, if it names something else that would be called with a stored run's arguments.

    This imports its module, as making the environment would.
    """
    if "__main__" in env_id:
        # Importing a package's program would run it.
        return [env_id]
    if (found := find_object(env_id)) is None:
        return []
    if isinstance(found, ModuleType):
        harmless = hasattr(found, "parallel_env") or hasattr(found, "raw_env")
    else:
        bases = ((c.__module__.split(".")[0], c.__name__) for c in getattr(found, "__mro__", ()))
        harmless = not _ENV_CLASSES.isdisjoint(bases)
    return [] if harmless else [env_id]


def settings_to_plain(settings: Any, section: str) -> dict[str, Any]:
    """An environment's or an algorithm's settings, as a checkpoint stores them.

    Arguments that are not plain data would make the whole file unsafe to load. They are stored
    as null, and named under `lost`.
    """
    values = {setting.name: getattr(settings, setting.name) for setting in fields(settings)}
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

    path = class_path(type(settings))
    return {"class_path": path, "init_args": plain(values, section), "lost": lost}
