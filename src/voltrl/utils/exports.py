"""The settings of built-in algorithms and tasks, which `voltrl.settings` offers beside its own."""

from importlib import import_module
from typing import Any

HOMES = {
    **dict.fromkeys(("APPOSettings", "MAPPOSettings"), "algorithms.ppo"),
    **dict.fromkeys(("A2CSettings", "A2CPERSettings"), "algorithms.a2c"),
    **dict.fromkeys(
        ("ESSettings", "OpenAIESSettings", "ARSSettings", "DFDSettings"), "algorithms.es"
    ),
    **{f"{name}Settings": f"algorithms.{name.lower()}" for name in ("BC", "SAC", "DQN", "IQL")},
    **{f"{t}Settings": f"tasks.{t.lower()}" for t in ("Bridge", "Driving", "Maze", "Rice")},
    **dict.fromkeys(("NocturneSettings", "NocturneSummarySettings"), "tasks.driving"),
}
"""The package that defines each. It is imported when the name is first used."""


def exported_settings(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'voltrl.settings' has no attribute {name!r}")
    return getattr(import_module(f"voltrl.{HOMES[name]}"), name)


def public_path(path: str) -> str:
    """A settings class's path in `voltrl.settings`, which stays valid if its module moves."""
    name = path.rpartition(".")[2]
    home = "voltrl." if name in HOMES else "voltrl.settings."
    return f"voltrl.settings.{name}" if path.startswith(home) else path
