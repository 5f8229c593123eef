"""Composing a command with Hydra, and handing the result to the resolver.

Hydra merges only the chosen presets, the user's own files and the overrides. Every other setting is
left as `???`, for the resolver to fill in.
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
    with _searching(folders, trust), hydra.initialize(version_base="1.3"):
        overrides = [_as_hydra_takes(word, declared=set()) for word in words]
        composed = hydra.compose("train", overrides, return_hydra_config=True)
    return composed, composed.hydra


def run_hydra(
    job: Callable[[DictConfig], Any], words: list[str], folders: list[str], trust: bool
) -> None:
    """Run `job` as a Hydra application, with its sweepers, launchers and options."""
    before = sys.argv
    with (
        _searching(folders, trust, sweeping=True),
        # Otherwise Hydra prints an error in its own way, and exits.
        environment_variables(HYDRA_FULL_ERROR="1"),
        hydras_help_unchecked(),
    ):
        declared = _declared_keys()
        # Hydra refuses an option between two overrides.
        overrides = [word for word in words if re.match(r"~|[^-].*=", word)]
        options = [word for word in words if word not in overrides]
        sys.argv = [before[0], *(_as_hydra_takes(word, declared) for word in overrides), *options]
        try:
            hydra.main(None, "train", version_base="1.3")(job)()
        finally:
            sys.argv = before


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


def _as_hydra_takes(word: str, declared: set[str]) -> str:
    """Add Hydra's `++` to a key that its config lacks. The resolver refuses the unknown ones."""
    word = as_override(word)
    key = word.partition("=")[0].lstrip("+")
    folders = (*config_folders(), *_SearchPath.own_folders)
    is_group = re.search("[/@]", key) or any((folder / key).is_dir() for folder in folders)
    if key in presets.GROUPS and word.endswith("=null"):
        raise presets.unknown_choice(key, "null", presets.names(key))
    if "=" not in word or is_group or key.startswith(("~", "hydra.")):
        return word
    return word.lstrip("+") if key in declared else f"++{word.lstrip('+')}"


def _declared_keys() -> set[str]:
    """The keys that a sweeper may set without a `+`, as in `hydra.sweeper.params`."""
    return {key for key in known_keys() if not key.endswith("kwargs")}


@contextmanager
def _searching(folders: list[str], trust: bool, sweeping: bool = False) -> Iterator[None]:
    """Show Hydra our presets and the user's folders, and explain its errors."""
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise SetupError(f"There is no folder {folder}. Name one that has your settings files.")
        # A settings file can name code to run.
        require_trust(str(folder), trust or not run_folder_of(folder))
    _SearchPath.own_folders = [Path(folder).absolute() for folder in folders]
    _SearchPath.sweeping = sweeping
    for plugin in (_Folder, _Classes, _SearchPath):
        Plugins.instance().register(plugin)
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain_hydra(error) from error


class _SearchPath(SearchPathPlugin):
    own_folders: ClassVar[list[Path]] = []
    sweeping = False

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in (*config_folders(), *self.own_folders):
            search_path.append("voltrl", f"{_Folder.scheme()}://{folder}")
        search_path.append("voltrl", f"{_Classes.scheme()}://{'sweep' * self.sweeping}")


class _Source(ConfigSource):
    """A place in which Hydra looks for configs."""

    def entries(self, group: str) -> list[str]:
        """The names of the configs in a group."""
        raise NotImplementedError

    def read(self, path: str) -> tuple[Tree, str | None]:
        """A config's content, and the package that it asks to be put in."""
        raise NotImplementedError

    def load_config(self, config_path: str) -> ConfigResult:
        content, package = self.read(config_path.removesuffix(".yaml"))
        source = f"{self.scheme()}://{self.path}"
        return ConfigResult(self.provider, source, OmegaConf.create(content), {"package": package})

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return not config_path or bool(self.entries(config_path))

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return name in self.entries(group)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return [] if config_path else [*filter(self.is_group, presets.GROUPS)]
        return self.entries(config_path)


class _Folder(_Source):
    """A folder of YAML files, read as `voltrl.presets` reads them."""

    @staticmethod
    def scheme() -> str:
        return "voltrl-folder"

    def entries(self, group: str) -> list[str]:
        return sorted(file.stem for file in Path(self.path, group).glob("*.yaml"))

    def read(self, path: str) -> tuple[Tree, str | None]:
        file = Path(self.path, f"{path}.yaml")
        return read_settings(file), presets.package_of(file)


class _Classes(_Source):
    """The settings classes, as choices such as `env=gym` and as `/schema/NAME`."""

    @staticmethod
    def scheme() -> str:
        return "voltrl-classes"

    def entries(self, group: str) -> list[str]:
        return ["run", *presets.schemas()] if group == "schema" else [*presets.classes(group)]

    def read(self, path: str) -> tuple[Tree, str | None]:
        group, _, name = path.partition("/")
        if path == "schema/run":
            # These keys slow composing down, and only a sweeper needs them.
            return nested(
                dict.fromkeys(sorted(_declared_keys()) if self.path else (), MISSING)
            ), None
        cls = presets.schemas()[name][1] if group == "schema" else presets.classes(group)[name]
        return {"class_path": class_path(cls)}, None
