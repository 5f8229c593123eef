"""Settings of RICE-N."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from voltrl.settings.envs import EnvSettings
from voltrl.settings.ranges import NonNegativeInt, Range
from voltrl.tasks.rice.files import read_source, read_world
from voltrl.tasks.rice.world import MOST_REGIONS, World, synthetic_world
from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.references import absolute

_PROTOCOLS = ("none", "bilateral", "club")


@dataclass(kw_only=True)
class RiceSettings(EnvSettings):
    """RICE-N: regions save, mitigate, trade and negotiate for a century, in one climate."""

    adapter = "voltrl.tasks.rice.env.RiceEnv"
    family = "rice"
    closing_commands = (("rice", "submit"), ("rice", "report"))

    regions: str | None = None
    """A folder of the competition's region files; null makes a synthetic world."""
    num_regions: Annotated[int, Range(at_least=2, at_most=MOST_REGIONS)] = 27
    """The number of regions in the synthetic world."""
    world_seed: NonNegativeInt = 0
    """The seed of the synthetic world, which the run's `seed` does not affect."""
    levels: Annotated[int, Range(at_least=2, at_most=1000)] = 10
    """Options of each economic choice. Level k is the fraction k / levels."""
    negotiation: bool = False
    """Negotiate before each period, by the bilateral protocol unless another is named."""
    protocol: str | None = None
    """none, bilateral, club, or your own as `my_module:MyProtocol` or `file.py:MyProtocol`."""
    region_defaults: str | None = None
    """The default.yml that goes with `regions`, if it lies in another folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id:
            raise SetupError(f"env=rice has no id. To choose a world, set env.regions={self.id}.")
        if self.regions and (self.num_regions, self.world_seed) != (RiceSettings.num_regions, 0):
            raise SetupError(
                "env.num_regions and env.world_seed are for a synthetic world. "
                "Drop them, or set env.regions=null."
            )
        if self.negotiation and self.protocol == "none":
            raise SetupError("env.negotiation=true contradicts env.protocol=none. Drop one.")
        if self.region_defaults and not self.regions:
            raise SetupError("env.region_defaults is for region files. Name them in env.regions.")
        self.regions, self.region_defaults = absolute(self.regions), absolute(self.region_defaults)
        if self.protocol is not None and self.protocol not in _PROTOCOLS:
            place, _, name = self.protocol.rpartition(":")
            if not place:
                raise SetupError(
                    f"env.protocol={name} is unknown. {suggest(name, _PROTOCOLS)} "
                    "Name your own as my_module:MyProtocol."
                )
            if place.lower().endswith((".py", ".zip")):
                self.protocol = f"{absolute(place)}:{name}"

    @property
    def chosen_protocol(self) -> str:
        return self.protocol or ("bilateral" if self.negotiation else "none")

    def make_world(self) -> World:
        """The world of the region files, or else the synthetic one."""
        if self.regions is None:
            return synthetic_world(self.num_regions, self.world_seed)
        defaults = Path(self.region_defaults) if self.region_defaults else None
        return read_world(Path(self.regions), defaults)

    def fingerprints(self) -> dict[str, str]:
        """Digests of the protocol's source and of the world's numbers, so comments do not count."""
        contents = {"env.regions": self.make_world().tobytes()} if self.regions else {}
        if (place := self.chosen_protocol.rpartition(":")[0]).lower().endswith((".py", ".zip")):
            contents["env.protocol"] = read_source(Path(place)).encode()
        return {key: hashlib.sha256(each).hexdigest()[:16] for key, each in contents.items()}

    def user_code(self) -> list[str]:
        return [] if self.chosen_protocol in _PROTOCOLS else [self.chosen_protocol]
