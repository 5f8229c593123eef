"""What voltrl fills in where a command is silent."""

from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any

Flat = dict[str, Any]
"""Values under dotted keys, such as `algo.lr`."""


def defaults_of(cls: type, prefix: str = "") -> Flat:
    flat: Flat = {}
    for setting in fields(cls):
        factory, key = setting.default_factory, prefix + setting.name
        default = setting.default if factory is MISSING else factory()
        flat |= defaults_of(type(default), f"{key}.") if is_dataclass(default) else {key: default}
    return flat


@dataclass
class Defaults:
    """Those of one version of voltrl for one task. Each of the last three beats the one before."""

    classes: list[str]
    """The names of the settings classes of the algorithm and of the environment."""
    plain: Flat = field(default_factory=dict)
    tuned: Flat = field(default_factory=dict)
    groups: dict[str, Flat] = field(default_factory=dict)
    """What voltrl's own file sets for each choice, such as `policy=lstm`."""


@dataclass
class Command:
    """Where a command's settings come from."""

    own: list[str]
    """The keys that the user set, on the command line or in a file."""
    defaults: Defaults
    """Today's, for all the others."""
    use_tuned: bool = False
    tuned_family: str = ""
    """Where the task's tuned files are, such as `ppo/atari`."""
    names_folder: bool = False
    """Its `run_dir` was made up from a hash, for a job of a sweep."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Command":
        values: Flat = plain | {"defaults": Defaults(**plain["defaults"])}
        return cls(**values)

    def filled_in(self, other: Defaults) -> Flat:
        """What it leaves unsaid, by the defaults of another version.

        A setting which that version did not have gets its plain default, and is not tuned.
        """
        values = self.defaults.plain | other.plain | (other.tuned if self.use_tuned else {})
        for choice, today in self.defaults.groups.items():
            values |= other.groups.get(choice, today)
        return {key: values[key] for key in self.defaults.plain if key not in self.own}

    def tuned_in(self, settings: Flat) -> Flat:
        """Those of a run's settings that have today's tuned values because nobody set them."""
        chosen = {*self.own, *(key for group in self.defaults.groups.values() for key in group)}
        tuned = self.defaults.tuned.items() if self.use_tuned else ()
        return {k: v for k, v in tuned if k not in chosen and settings.get(k) == v}
