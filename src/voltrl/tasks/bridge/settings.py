"""Settings of bridge."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Self

from voltrl.settings.checks import SetupError
from voltrl.settings.games import GameSettings
from voltrl.settings.references import absolute


@dataclass
class BridgeSettings(GameSettings):
    """The auction of contract bridge, scored from double-dummy tables."""

    adapter = "voltrl.tasks.bridge.env.BridgeEnv"
    family = "bridge"
    extra = "bridge"
    space_settings = ("observation", "state")
    scripts = ("rules", "pass", "ben:FILE.onnx")

    num_envs: int = 512
    _: KW_ONLY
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
    state: Literal["hands", "tricks"] = "hands"
    """What a central critic sees besides: the other hands, or what each contract would score."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id:
            raise SetupError(f"env=bridge has no id. To choose deals, set env.deals={self.id}.")
        if self.max_episode_steps is not None:
            raise SetupError(
                "An auction that can be cut short rewards stalling. Set env.max_episode_steps=null."
            )
        self.deals, self.eval_deals = absolute(self.deals), absolute(self.eval_deals)
        self.auctions = absolute(self.auctions)

    def for_eval(self) -> Self:
        if self.evaluating:
            return self
        return replace(
            super().for_eval(), deals=None, auctions=None, duplicate=True, evaluating=True
        )
