"""Composing a command with Hydra, and handing the result to the resolver.

Hydra merges only the chosen presets, the user's own files and the overrides. The resolver fills in
every other setting.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voltrl import presets
from voltrl.cli.typed import as_override, explain_hydra
from voltrl.plugins import config_folders
from voltrl.runs.keys import known_keys
from voltrl.runs.resolver import Command, resolve
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Tree, nested
from voltrl.utils.imports import class_path
from voltrl.utils.reading import read_settings
from voltrl.utils.trust import require_trust, run_folder_of
from voltrl.utils.workarounds import environment_variables, hydras_help_unchecked


def compose(words: list[str], folders: list[str], trust: bool) -> tuple[DictConfig, DictConfig]:
    """The config of one job, and Hydra's own. `folders` are the user's, from `--config-dir`."""
    with (
        _searching(folders, trust, declared=set()),
        # `hydra.initialize` would spend a third of the time on reading the call stack's source.
        hydra.initialize_config_dir(str(Path(__file__).parent), version_base="1.3"),
    ):
        overrides = [*map(_as_hydra_takes, words)]
        composed = hydra.compose("train", overrides, return_hydra_config=True)
    return composed, composed.hydra


def run_hydra(
    job: Callable[[DictConfig], Any], words: list[str], folders: list[str], trust: bool
) -> None:
    """Run `job` as a Hydra application, with its sweepers, launchers and options."""
    before = sys.argv
    # A sweeper may set these without a `+`. They slow composing down, so a single job has none.
    declared = {key for key in known_keys() if not key.endswith("kwargs")}
    with (
        _searching(folders, trust, declared),
        # Otherwise Hydra prints an error in its own way, and exits.
        environment_variables(HYDRA_FULL_ERROR="1"),
        hydras_help_unchecked(),
    ):
        # Hydra refuses an option between two overrides.
        overrides = [word for word in words if re.match(r"~|[^-].*=", word)]
        options = [word for word in words if word not in overrides]
        sys.argv = [before[0], *map(_as_hydra_takes, overrides), *options]
        try:
            hydra.main(None, "train", version_base="1.3")(job)()
        finally:
            sys.argv = before


def with_default_env(words: list[str]) -> list[str]:
    """Add `env=none` to a command that names only a data set, in place of the default task."""
    keys = {word.lstrip("+").partition("=")[0] for word in words}
    return [*words, "env=none"] if "dataset" in keys and "env" not in keys else words


def command_of(composed: DictConfig, hydra_config: Any, trust: bool) -> Command:
    choices = hydra_config.runtime.choices
    shipped = {
        f"{group}={name}": presets.load(group, name)
        for group in presets.GROUPS
        if (name := choices.get(group)) in presets.names(group)
    }
    typed = {word.lstrip("+~").partition("=")[0] for word in overrides_of(hydra_config)}
    name = f"{choices.get('algo')}-{choices.get('env')}"
    command = resolve(chosen_in(composed), shipped, typed, name)
    command.trust = trust
    return command


def overrides_of(hydra_config: Any) -> list[str]:
    """A job's overrides as they were typed, with any interpolation left as it is."""
    words: Any = OmegaConf.to_container(hydra_config.overrides.task)
    return words


def chosen_in(composed: DictConfig) -> Tree:
    """The settings that a preset, a file or an override has given a value."""

    def given(node: Any) -> Any:
        if not (isinstance(node, dict) and node):
            return node
        parts = {key: given(part) for key, part in node.items()}
        return {key: part for key, part in parts.items() if part != MISSING} or MISSING

    tree: Any = OmegaConf.to_container(composed)
    return given({key: part for key, part in tree.items() if key != "hydra"})


def _as_hydra_takes(word: str) -> str:
    """Add Hydra's `++` to a key that its config lacks. The resolver refuses the unknown ones."""
    word = as_override(word)
    key = word.partition("=")[0].lstrip("+")
    is_group = re.search("[/@]", key) or any(
        (folder / key).is_dir() for folder in _SearchPath.folders
    )
    if key in presets.GROUPS and word.endswith("=null"):
        raise presets.unknown_choice(key, "null", presets.names(key))
    if "=" not in word or is_group or key.startswith(("~", "hydra.")):
        return word
    return word.lstrip("+") if key in _SearchPath.declared else f"++{word.lstrip('+')}"


@contextmanager
def _searching(folders: list[str], trust: bool, declared: set[str]) -> Iterator[None]:
    """Show Hydra our presets, the user's folders and the `declared` keys. Explain its errors."""
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise SetupError(f"There is no folder {folder}. Name one that has your settings files.")
        # A settings file can name code to run.
        require_trust(str(folder), trust or not run_folder_of(folder))
    _SearchPath.folders = [*config_folders(), *(Path(folder).absolute() for folder in folders)]
    _SearchPath.declared = declared
    for plugin in (_Source, _SearchPath):
        Plugins.instance().register(plugin)
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain_hydra(error) from error


class _SearchPath(SearchPathPlugin):
    """Adds `_Source` to the places that Hydra searches, and tells it about the current command."""

    folders: ClassVar[list[Path]] = []
    declared: ClassVar[set[str]] = set()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("voltrl", "voltrl://")


class _Source(ConfigSource):
    """Serves the folders' files as `voltrl.presets` reads them, and then the settings classes.

    A class is a choice, such as `env=gym`, and also `/schema/NAME` for a file's defaults list.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._folders = _SearchPath.folders
        classes = {f"schema/{name}": cls for name, (_, cls) in presets.schemas().items()}
        for group in presets.GROUPS:
            classes |= {f"{group}/{name}": cls for name, cls in presets.classes(group).items()}
        self._nodes = {name: {"class_path": class_path(cls)} for name, cls in classes.items()}
        self._nodes["schema/run"] = nested(dict.fromkeys(sorted(_SearchPath.declared), MISSING))

    @staticmethod
    def scheme() -> str:
        return "voltrl"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removesuffix(".yaml")
        files = (folder / f"{name}.yaml" for folder in self._folders)
        file = next(filter(Path.is_file, files), None)
        content = OmegaConf.create(read_settings(file) if file else self._nodes[name])
        header = {"package": presets.package_of(file) if file else None}
        return ConfigResult(self.provider, "voltrl://", content, header)

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return not config_path or bool(self.list(config_path, None))

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return name in self.list(group, None)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return [] if config_path else [*presets.GROUPS]
        files = (file.stem for x in self._folders for file in (x / config_path).glob("*.yaml"))
        nodes = (name.partition("/") for name in self._nodes)
        return sorted({*files, *(name for group, _, name in nodes if group == config_path)})
