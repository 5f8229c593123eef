"""Settings of each kind of environment."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, ClassVar, Literal, Self

from voltrl.settings.ranges import Fraction, NonNegativeInt, Positive, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import Entries, entry_paths
from voltrl.utils.trust import unless_an_environment

# Given `dict[str, Any]`, jsonargparse would read "007" as 7 and build any class that a value names.
Arguments = dict


@dataclass
class EnvSettings(Settings, prefix="env."):
    """What every environment is given."""

    adapter: ClassVar[str]
    """Import path of the `BatchedEnv` that these settings make."""
    family: ClassVar[str] = "own"
    """The name under which tuned settings for this kind of environment are kept."""
    example_id: ClassVar[str] = ""
    """An `id` to suggest, for a kind of environment that needs one."""
    extra: ClassVar[str | None] = None
    """The extra of voltrl that installs the libraries which the adapter imports."""
    scripts: ClassVar[tuple[str, ...]] = ()
    """The names of the scripted players that come with it. One that reads a file is listed as
    `name:FILE.suffix`, and is asked for with the file's path in that place.
    """
    closing_commands: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The voltrl commands that are run on the folder of a run that has just finished."""
    text_view: ClassVar[str] = "voltrl.envs.text_view.TextView"
    """Import path of the `TextView` through which a person plays it."""
    space_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that change what a network is shown or may do, and so belong to its weights."""

    id: str = ""
    """The environment's name in its library."""
    num_envs: PositiveInt = 8
    """Environments per rank, shared out among its workers."""
    _: KW_ONLY
    max_episode_steps: PositiveInt | None = None
    """Truncate episodes after this many steps; null keeps the environment's own limit."""
    action_repeat: PositiveInt = 1
    """Steps for which each action is held. Budgets, curves and time limits count all of them."""
    render: bool = False
    """Make the environment ready to draw itself. Recording sets this for its own copy."""
    score: str | None = None
    """The metric that ranks policies, such as info/is_success; null keeps the environment's own."""
    info_sums: list[str] = field(default_factory=list)
    """Keys of `info` to add up over an episode. Of the others, the last step's value is logged."""
    max_items: PositiveInt = 128
    """The most items that a Sequence in an observation may have."""
    single_instance: bool = False
    """A process may have only one instance, in which training and evaluation take turns."""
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


@dataclass
class NoEnvSettings(EnvSettings):
    """No environment, for a run that learns from a data set and is not evaluated."""

    adapter = "voltrl.envs.adapters.none.NoEnv"
    family = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id:
            raise SetupError(f"env.id={self.id} needs its kind of environment. Add env=gym.")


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
    """Wrappers, innermost first. Each is an import path, or {path: PATH, ARGUMENT: VALUE, ...}."""
    critic_only: list[str] = field(default_factory=list)
    """Keys of a Dict observation that the critic sees and the actor does not."""
    obey_observed_mask: bool = True
    """Take the `action_mask` of a Dict observation for the mask, if it has a flag per option."""

    def user_code(self) -> list[str]:
        maker = unless_an_environment(self.id) if self.id_module() else []
        return [*maker, *entry_paths("env.wrappers", self.wrappers)]

    def id_module(self) -> str | None:
        return self.id.partition(":")[0] if ":" in self.id else None


@dataclass(kw_only=True)
class RobotSettings(GymSettings):
    """A batched simulator that is made once, on the learner's device."""

    num_envs: int = 512
    single_instance: bool = True
    device: Literal["auto", "cpu", "learner"] = "learner"
    action_bound: Positive | None = None
    """Keep each number of an action within this distance of 0. Some algorithms need bounds."""
    critic_only: list[str] | None = None  # type: ignore[assignment]
    """Groups besides `critic` that the actor must not see. A task with further ones needs this."""

    def user_code(self) -> list[str]:
        return entry_paths("env.wrappers", self.wrappers)


@dataclass(kw_only=True)
class ManiSkillSettings(RobotSettings):
    """A task of ManiSkill 3, such as env.id=PickCube-v1. Its episodes go on after a success."""

    adapter = "voltrl.envs.adapters.robots.ManiSkillEnv"
    family = "maniskill"
    example_id = "PickCube-v1"


@dataclass(kw_only=True)
class MjlabSettings(RobotSettings):
    """A task of mjlab. env.kwargs are numbers in its configuration, by their dotted paths."""

    adapter = "voltrl.envs.adapters.robots.MjlabEnv"
    family = "mjlab"
    example_id = "Mjlab-Cartpole-Balance"


@dataclass(kw_only=True)
class IsaacLabSettings(RobotSettings):
    """A task of Isaac Lab 3. env.kwargs are numbers in its configuration, by their dotted paths."""

    adapter = "voltrl.envs.adapters.robots.IsaacLabEnv"
    family = "isaaclab"
    example_id = "Isaac-Cartpole"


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
    """Lines that frames leave out at the bottom."""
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
    """Let the learner treat each point as an ending, as in Pong, where rallies start afresh."""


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


@dataclass(kw_only=True)
class DMCSettings(EnvSettings):
    """A task of the DeepMind Control Suite from states, such as env.id=cheetah-run."""

    adapter = "voltrl.envs.adapters.envpool.DMCEnv"
    family = "dmc"
    example_id = "cheetah-run"
    extra = "envpool"

    action_repeat: int = 2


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
    """Let agents choose any force. Otherwise each chooses among a few fixed ones."""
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
    """Arguments for the class or function that makes the environment."""
    wrappers: Entries = field(default_factory=list)
    """TorchRL's transforms, written as Gymnasium's wrappers are."""

    def user_code(self) -> list[str]:
        return [self.id, *entry_paths("env.wrappers", self.wrappers)]
