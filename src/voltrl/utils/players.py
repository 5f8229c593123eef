"""The names of opponents and teachers: scripts, functions and stored policies."""

import re
from pathlib import Path
from typing import Any

from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.imports import is_object
from voltrl.utils.reading import file_digest
from voltrl.utils.references import absolute, locate

SELVES = ("self", "pool", "init_from")
"""The opponents that are the learner's own policy, now or earlier."""


class PinnedPlayer(str):
    """A stored policy's name that carries the file's content, so that workers need no file."""

    checkpoint: dict[str, Any]
    digest: str
    policy: Any = None
    """The policy itself, where the user's trust has already let it be built."""

    @classmethod
    def of(cls, name: str, policy: Any) -> "PinnedPlayer":
        player = cls(Path(name).absolute())
        player.policy = policy
        return player


def fingerprints_of(players: dict[str, list[str]]) -> dict[str, str]:
    """The digests of the stored policies that each setting names."""
    found = {key: [digest_of(x) for x in names if is_stored(x)] for key, names in players.items()}
    return {key: "+".join(digests) for key, digests in found.items() if digests}


def digest_of(player: str) -> str:
    if isinstance(player, PinnedPlayer):
        return player.digest
    path = Path(player)
    return file_digest(path / "checkpoints" / "last.ckpt" if path.is_dir() else path)


def is_stored(player: str) -> bool:
    """Whether a name that `checked_player` has given is that of a stored policy."""
    return Path(player).is_absolute()


def checked_player(key: str, name: str, *special: str, scripts: tuple[str, ...]) -> str:
    """Check the name of an opponent or a teacher, and return it with any path made absolute.

    `key` is its setting, and `special` are further names that this setting takes.
    """
    if isinstance(name, PinnedPlayer):
        return name
    known = ("random", *special, *scripts)
    script, _, file = name.partition(":")
    if f"{script}:FILE{Path(file).suffix.lower()}" in scripts:
        return f"{script}:{absolute(file)}"
    if name in known or is_function(name):
        return name
    for form in scripts:
        if form.endswith(f":FILE{Path(name).suffix.lower()}"):
            raise SetupError(f"{key}: {name} is no checkpoint. Name such a file as {form}.")
    path = locate(name)
    if not path.exists():
        raise SetupError(
            f"{key}: {name} is not a run folder, a checkpoint or a module:function. "
            + suggest(name, known)
        )
    return str(path.absolute())


def is_function(name: str) -> bool:
    return is_object(name) or re.fullmatch(r"[\w.]+:[\w.]+", name) is not None
