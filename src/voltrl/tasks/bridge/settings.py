"""Settings of bridge."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from voltrl.settings.games import GameSettings
from voltrl.utils.errors import SetupError
from voltrl.utils.reading import file_digest
from voltrl.utils.references import absolute


@dataclass
class BridgeSettings(GameSettings):
    """The auction of contract bridge, scored from double-dummy tables."""

    adapter = "voltrl.tasks.bridge.env.BridgeEnv"
    family = "bridge"
    extra = "bridge"
    space_settings = ("observation", "state")
    text_view = "voltrl.tasks.bridge.text.BridgeView"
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
    """Evaluation takes this and `vulnerable` from a PBN board that has them."""
    vulnerable: Literal["none", "NS", "EW", "all", "random"] = "none"
    observation: Literal["canonical", "detailed", "compact"] = "canonical"
    """OpenSpiel's 480 bits; 900, which also show passes after a bid; or a player's summary."""
    symmetries: bool = True
    """Train on each deal with its suits and seats changed round, which makes 96 boards of it."""
    evaluating: bool = False
    """Go through `eval_deals` in order. Evaluation sets this for itself."""
    state: Literal["hands", "tricks"] = "hands"
    """What a central critic sees besides: the other hands, or what each contract would score."""
    hold_out: bool = True
    """Leave evaluation's deals out of training's deals and auctions, in any of their 96 forms."""
    trained_on: str | None = None
    """Training's `deals`. Evaluation sets this for itself."""
    halved_deals: str | None = None
    """Training's `eval_deals`, of which half choose checkpoints. Evaluation sets this too."""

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
        files = replace(super().for_eval(), trained_on=self.deals, halved_deals=self.eval_deals)
        files = replace(files, deals=None, eval_deals=None, auctions=None)
        return replace(files, duplicate=True, evaluating=True)

    @property
    def named_for_eval(self) -> str | None:
        """The file that was named after training, as for `voltrl eval`, which is played whole."""
        deals, trained_on = (x and Path(x).resolve() for x in (self.deals, self.trained_on))
        return self.eval_deals or (None if deals == trained_on else self.deals)

    def fingerprints(self) -> dict[str, str]:
        names = ("deals", "eval_deals", "auctions", "halved_deals")
        files = {name: [file] for name in names if (file := getattr(self, name))}
        players = {"opponents": self.opponents, "other_rivals": self.other_rivals}
        for name, each in (players | {"rival": [self.rival or ""]}).items():
            files[name] = [x.removeprefix("ben:") for x in each if x.startswith("ben:")]
        found = super().fingerprints()
        for name, each in files.items():
            if digests := [file_digest(Path(file)) for file in each]:
                found[f"env.{name}"] = found.get(f"env.{name}", "") + "".join(digests)
        return found
