"""Prints the API reference as Markdown: each public name, and then the modules' own rules."""

import logging
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import griffe
from griffe2md import render_object_docs

PUBLIC_MODULES = ("voltrl", "voltrl.settings", "voltrl.tasks.driving", "voltrl.tasks.rice")
# No `__all__` has these, but they document inherited members, and the settings of a whole run.
_OTHERS = (
    *("data.env.EnvDataModule", "data.base.DataModule", "learning.metrics.StepCountingModule"),
    *(f"settings.run.{x}Settings" for x in ("Run", "Machine", "Logger", "Checkpoint", "Registry")),
    "settings.envs.RobotSettings",
)
_STYLE: Any = {
    # A member without a docstring is plumbing, or one of Lightning's hooks.
    **dict.fromkeys(("show_if_no_docstring", "inherited_members", "summary"), False),
    **dict.fromkeys(("show_root_full_path", "show_object_full_path"), False),
    "show_root_members_full_path": False,
    "members_order": "source",
    "heading_level": 3,
}


def sections() -> Iterator[str]:
    source = griffe.load("voltrl", docstring_parser="google", docstring_options={"warnings": False})
    assert isinstance(source, griffe.Module)
    yield "# API reference"
    for module in map(import_module, PUBLIC_MODULES):
        yield f"## `{module.__name__}`"
        for name in sorted(module.__all__):
            # Most names are exported lazily, which reading the source cannot follow.
            home = getattr(module, name).__module__.removeprefix("voltrl.")
            yield _rendered(source[f"{home}.{name}"])
    yield "## Base classes, and the settings of a run"
    yield from (_rendered(source[path]) for path in _OTHERS)
    yield "## Rules and formats, by module"
    yield from _notes(source)


def _rendered(found: griffe.Object) -> str:
    """Without the links to types, which have no place on this page to lead to."""
    # A field of settings without a docstring changes its base's default.
    style = _STYLE | {"show_if_no_docstring": found.name.endswith("Settings")}
    return re.sub(r"\[([^][]+)\]\(#[^)]*\)", r"\1", render_object_docs(found, style).strip())


def _notes(module: griffe.Module) -> Iterator[str]:
    """The docstrings of the modules that say more than their job."""
    if module.docstring and "\n\n" in module.docstring.value:
        yield f"### `{module.path}`\n\n{module.docstring.value}"
    for _, member in sorted(module.members.items()):
        if isinstance(member, griffe.Module):
            yield from _notes(member)


if __name__ == "__main__":
    # griffe warns that it cannot read an `__all__` that is computed, which this does not need.
    logging.getLogger("griffe").setLevel(logging.ERROR)
    print(*sections(), sep="\n\n")
