"""Settings of the environments that can have opponents."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from voltrl.settings.envs import Arguments, EnvSettings
from voltrl.settings.ranges import PositiveInt
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import Entries, entry_paths
from voltrl.utils.players import (
    SELVES,
    checked_player,
    fingerprints_of,
    is_function,
)
from voltrl.utils.trust import unless_an_environment


@dataclass(kw_only=True)
class GameSettings(EnvSettings):
    """An environment that may have two sides, of which a frozen opponent can play one.

    An opponent is `random`; one of the game's `scripts`; `my_module:choose`, a function from an
    observation and its mask to an action; or a run folder, checkpoint or `name@version`.
    """

    opponents: list[str] = field(default_factory=lambda: ["self"])
    """Whom training plays, drawn per episode: `self`; a `pool` of earlier selves; `init_from`, the
    policy that the run started from, which is `self` in a run from nothing; or others.
    """
    pool_size: PositiveInt = 8
    """The pool holds this many of the latest selves that joined it."""
    pool_every: PositiveInt = 50
    """Updates between one self joining the pool and the next."""
    rival: str | None = "auto"
    """The opponent whom evaluation plays for its score. `auto` is the game's; null, self-play."""
    other_rivals: list[str] = field(default_factory=list)
    """Further opponents that evaluation plays."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.opponents:
            raise SetupError("env.opponents is empty. For self-play, set env.opponents=[self].")
        player = partial(checked_player, scripts=self.scripts)
        self.opponents = [player("env.opponents", name, *SELVES) for name in self.opponents]
        self.other_rivals = [player("env.other_rivals", name) for name in self.other_rivals]
        self.rival = self.rival and player("env.rival", self.rival, "auto")

    def for_eval(self) -> Self:
        return replace(self, opponents=["self"])

    def user_code(self) -> list[str]:
        return [name for names in self.players().values() for name in names if is_function(name)]

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | fingerprints_of(self.players())

    def players(self) -> dict[str, list[str]]:
        """The names under each setting that names opponents."""
        rival = [self.rival] if self.rival else []
        return {
            "env.opponents": self.opponents,
            "env.rival": rival,
            "env.other_rivals": self.other_rivals,
        }

    def with_players(self, change: Callable[[str], str]) -> Self:
        """A copy in which each opponent's name is changed. No file is looked for."""
        changed = copy(self)
        changed.opponents = [*map(change, self.opponents)]
        changed.other_rivals = [*map(change, self.other_rivals)]
        changed.rival = self.rival and change(self.rival)
        return changed


@dataclass(kw_only=True)
class PettingZooSettings(GameSettings):
    """Any PettingZoo environment, parallel or turn-based, named by env.id.

    The id is a module that has `parallel_env` or `env`, such as `mpe2.simple_spread_v3`, or else
    `my_module:make`, where that is any class or function that makes one.
    """

    adapter = "voltrl.envs.adapters.pettingzoo.PettingZooEnv"
    family = "pettingzoo"
    example_id = "mpe2.simple_spread_v3"

    kwargs: Arguments = field(default_factory=dict)
    """Arguments for the class or function that makes the environment."""
    wrappers: Entries = field(default_factory=list)
    """Wrappers, innermost first. Each is an import path, or {path: PATH, ARGUMENT: VALUE, ...}."""
    use_state: bool = True
    """Show a central critic `state()`, if there is one, instead of all the observations."""

    def user_code(self) -> list[str]:
        own = [*unless_an_environment(self.id), *entry_paths("env.wrappers", self.wrappers)]
        return [*super().user_code(), *own]

    def id_module(self) -> str:
        return self.id.partition(":")[0]


@dataclass(kw_only=True)
class PongDuelSettings(GameSettings):
    """PettingZoo's two-player Atari Pong, as stacks of grey frames."""

    adapter = "voltrl.envs.adapters.pong_duel.PongDuelEnv"
    family = "pong_duel"
    extra = "pong-duel"
    space_settings = ("frame_stack", "frame_size", "crop")

    max_episode_steps: int | None = 10_000
    """Truncate a game after this many steps, since good players never end one."""
    frame_skip: PositiveInt = 4
    """Emulator frames per step."""
    frame_stack: PositiveInt = 4
    """Latest frames that make one observation."""
    frame_size: PositiveInt = 84
    """Height and width of a frame, in pixels."""
    terminal_on_reward: bool = False
    """Tell the learner that an episode ends at each point or fine. The game goes on."""
    crop: bool = False
    """Show only the court, without the score and the walls."""
