"""Settings of voltrl's own simulators."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from voltrl.settings.checks import SetupError, require_range, suggest
from voltrl.settings.envs import EnvSettings
from voltrl.settings.games import GameSettings

MOST_REGIONS = 1000
_PROTOCOLS = ("none", "bilateral", "club")


@dataclass
class DrivingSettings(EnvSettings):
    """Many vehicles, each driving to its own goal under Nocturne's rules."""

    adapter = "voltrl.tasks.driving.DrivingEnv"
    family = "driving"

    scenes: str | None = None
    """A Nocturne or GPUDrive scene file, or a folder of them; null generates scenes."""
    eval_scenes: str | None = None
    """The file or folder to evaluate on; null takes `scenes`."""
    generated_share: float = 0.0
    """The share of training's scenes that are generated although `scenes` is given."""
    episodes_per_scene: int = 8
    """Training plays a scene this many times in a row, since reading or making one is slow."""
    max_vehicles: int = 20
    """At most this many are controlled, drawn anew for each episode. The rest replay their log."""
    observation: Literal["compact", "full"] = "compact"
    """`full` is Nocturne's, of 13,470 numbers."""
    turn_head: bool = True
    """Otherwise the only head angle on offer is straight ahead."""
    remove_at_goal: bool = True
    """A vehicle leaves the scene when it reaches its goal."""
    remove_on_collision: bool = True
    """A vehicle leaves the scene when it hits another or a road edge."""
    collision_penalty: float = 0.0
    """Taken from the reward of each step that ends in a collision. A goal pays 8."""
    shaping: Literal["bonus", "penalty"] = "bonus"
    """Pay for being close to the goal's place, speed and heading, or charge for being far."""
    team_reward: bool = False
    """Pay each vehicle in the scene the sum of all their rewards."""
    baseline: bool = False
    """Also report what doing nothing achieves. Evaluation sets this for itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("env.", self, "episodes_per_scene", "max_vehicles", at_least=1)
        require_range("env.", self, "generated_share", at_least=0, at_most=1)
        require_range("env.", self, "collision_penalty", at_least=0)
        if self.id:
            raise SetupError(f"env=driving has no id. To choose scenes, set env.scenes={self.id}.")
        self.scenes, self.eval_scenes = _absolute(self.scenes), _absolute(self.eval_scenes)

    def held_out(self) -> Self:
        scenes = self.eval_scenes or self.scenes
        return replace(
            self, scenes=scenes, eval_scenes=None, generated_share=0.0, episodes_per_scene=1
        )

    def evaluations(self) -> list[Self]:
        rates = replace(self.held_out(), baseline=True)
        if not (self.remove_at_goal or self.remove_on_collision):
            return [rates]
        # The distance from the log is defined with nobody removed.
        return [rates, replace(rates, remove_at_goal=False, remove_on_collision=False)]


@dataclass
class BridgeSettings(GameSettings):
    """The auction of contract bridge, scored from double-dummy tables."""

    adapter = "voltrl.tasks.bridge.env.BridgeEnv"
    family = "bridge"
    scripts = ("rules", "pass")

    num_envs: int = 512
    other_rivals: list[str] = field(default_factory=lambda: ["pass"])
    deals: str | None = None
    """A .npy, .pbn or .pkl file of solved deals to train on; null takes those that ship."""
    eval_deals: str | None = None
    """Other deals, to evaluate on; null takes those that ship."""
    auctions: str | None = None
    """A PBN file, or one in OpenSpiel's text format, for `algo=bc` to learn from."""
    duplicate: bool = True
    """Bid each board at two tables for IMPs. Otherwise training bids it once, for points."""
    dealer: Literal["N", "E", "S", "W", "random"] = "N"
    vulnerable: Literal["none", "NS", "EW", "all", "random"] = "none"
    observation: Literal["canonical", "detailed", "compact"] = "canonical"
    """OpenSpiel's 480 bits; 900, which also show passes after a bid; or a player's summary."""
    symmetries: bool = True
    """Train on each deal with its suits and seats changed round, which makes 96 boards of it."""
    evaluating: bool = False
    """Go through `eval_deals` in order. Evaluation sets this for itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id:
            raise SetupError(f"env=bridge has no id. To choose deals, set env.deals={self.id}.")
        if self.max_episode_steps is not None:
            raise SetupError(
                "An auction that can be cut short rewards stalling. Set env.max_episode_steps=null."
            )
        self.deals, self.eval_deals = _absolute(self.deals), _absolute(self.eval_deals)
        self.auctions = _absolute(self.auctions)

    def held_out(self) -> Self:
        if self.evaluating:
            return self
        return replace(
            super().held_out(), deals=None, auctions=None, duplicate=True, evaluating=True
        )


@dataclass
class RiceSettings(EnvSettings):
    """RICE-N: regions save, mitigate, trade and negotiate for a century, in one climate."""

    adapter = "voltrl.tasks.rice.env.RiceEnv"
    family = "rice"
    closing_commands = (("rice", "submit"), ("rice", "report"))

    regions: str | None = None
    """A folder of the competition's region files; null makes a synthetic world."""
    num_regions: int = 27
    """Of the synthetic world."""
    world_seed: int = 0
    """Draws the synthetic world, which `seed` leaves as it is."""
    levels: int = 10
    """Options of each economic choice. Level k is the fraction k / levels."""
    negotiation: bool = False
    """Negotiate before each period, by the bilateral protocol unless another is named."""
    protocol: str | None = None
    """none, bilateral, club, or your own as `my_module:MyProtocol` or `file.py:MyProtocol`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("env.", self, "num_regions", at_least=2, at_most=MOST_REGIONS)
        require_range("env.", self, "levels", at_least=2, at_most=1000)
        require_range("env.", self, "world_seed", at_least=0)
        if self.id:
            raise SetupError(f"env=rice has no id. To choose a world, set env.regions={self.id}.")
        if self.regions and (self.num_regions, self.world_seed) != (RiceSettings.num_regions, 0):
            raise SetupError(
                "env.num_regions and env.world_seed are for a synthetic world. "
                "Drop them, or set env.regions=null."
            )
        if self.negotiation and self.protocol == "none":
            raise SetupError("env.negotiation=true contradicts env.protocol=none. Drop one.")
        self.regions = _absolute(self.regions)
        if self.protocol is not None and self.protocol not in _PROTOCOLS:
            place, _, name = self.protocol.rpartition(":")
            if not place:
                raise SetupError(
                    f"env.protocol={name} is unknown. {suggest(name, _PROTOCOLS)} "
                    "Name your own as my_module:MyProtocol."
                )
            if place.lower().endswith((".py", ".zip")):
                self.protocol = f"{_absolute(place)}:{name}"

    @property
    def chosen_protocol(self) -> str:
        return self.protocol or ("bilateral" if self.negotiation else "none")

    def user_code(self) -> list[str]:
        return [] if self.chosen_protocol in _PROTOCOLS else [self.chosen_protocol]


@dataclass
class MazeSettings(EnvSettings):
    """A grid in which moving right pays, and leads into a trap."""

    adapter = "voltrl.tasks.maze.MazeEnv"
    family = "maze"

    max_episode_steps: int | None = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_episode_steps is None:
            raise SetupError("The maze has no end of its own. Set env.max_episode_steps=200.")


def _absolute(path: str | None) -> str | None:
    """So that a checkpoint finds its files from any folder."""
    return path and str(Path(path).expanduser().absolute())
