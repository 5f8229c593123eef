"""Worlds as the competition's region files."""

import math
import reprlib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from voltrl.settings import SetupError
from voltrl.settings.checks import not_utf8, warn_about_input
from voltrl.tasks.rice.settings import MOST_REGIONS
from voltrl.tasks.rice.world import GLOBAL, REGIONAL, Parameter, World

LARGEST_FILE_KB = 64
MOST_PERIODS = 1000
FOLDER_IN_ARCHIVE = "world/"
_GLOBAL_MAP, _REGIONAL_MAP = "_DICE_CONSTANT", "_RICE_CONSTANT"
_WITHOUT_EFFECT = ("xeta", "xe_0", "xq_0", "xmu_0", "xT_2x", "xscale_1", "xscale_2")


def read_world(path: Path, defaults: Path | None = None) -> World:
    """From a folder, or from a submission archive. `defaults` stands in for its default.yml."""
    if defaults is not None and not defaults.is_file():
        raise SetupError(f"env.region_defaults={defaults} is not a file. Name a default.yml.")
    try:
        with ExitStack() as stack:
            folder: Traversable = path
            if path.suffix.lower() == ".zip":
                folder = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)), FOLDER_IN_ARCHIVE)
            return _read_folder(folder, defaults)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise SetupError(
            f"Cannot read env.regions={path}: {error}. Name a folder of region files."
        ) from error


def world_files(world: World) -> dict[str, str]:
    """The names and texts of files that `read_world` reads as this very world."""
    constants = {each.key: world.values[name].tolist() for name, each in GLOBAL.items()}
    files = {"default.yml": {"synthetic": world.synthetic, _GLOBAL_MAP: constants}}
    for region in range(world.regions):
        own = {each.key: float(world.values[name][region]) for name, each in REGIONAL.items()}
        files[f"{region:04}.yml"] = {_REGIONAL_MAP: own}
    return {name: yaml.safe_dump(content) for name, content in files.items()}


def _read_folder(folder: Traversable, named: Path | None) -> World:
    files = sorted(filter(_is_yaml, folder.iterdir()), key=lambda file: file.name)
    own = [file for file in files if Path(file.name).stem.lower() == "default"]
    regions = [file for file in files if file not in own and not _is_same(file, named)]
    defaults = [named] if named else own
    if len(defaults) != 1 or not 2 <= len(regions) <= MOST_REGIONS:
        raise SetupError(
            f"{folder} has {len(own)} default.yml and {len(regions)} other .yml files. Name a "
            f"folder with one of the former, and a file for each of 2 to {MOST_REGIONS:,} regions. "
            "If default.yml lies elsewhere, name it in env.region_defaults."
        )
    (default,) = defaults
    common = _in_lower_case(_load(default))
    unknown: dict[str, Traversable] = {}
    numbers = partial(_numbers, unknown=unknown)
    values = dict(numbers(default, common, _GLOBAL_MAP, GLOBAL))
    _require_all(default, values, GLOBAL, f"its {_GLOBAL_MAP}")
    if values["periods"] % 1 or values["periods"] > MOST_PERIODS:
        raise SetupError(f"{default}: xN needs a whole number of periods, up to {MOST_PERIODS:,}.")
    usual = dict(numbers(default, {_REGIONAL_MAP.lower(): {}} | common, _REGIONAL_MAP, REGIONAL))
    loaded = [(file, _load(file)) for file in regions]
    rows = [
        usual | dict(numbers(file, _in_lower_case(content), _REGIONAL_MAP, REGIONAL))
        for file, content in loaded
    ]
    _warn_of_strays(loaded)
    for key, file in unknown.items():
        warn_about_input(f"{file} sets {key}, which RICE-N lacks. It is ignored in every file.")
    for file, row in zip(regions, rows, strict=True):
        _require_all(file, row, REGIONAL, f"its {_REGIONAL_MAP}, or to that of {default.name}")
    values |= {name: np.array([row[name] for row in rows]) for name in REGIONAL}
    return World(values, synthetic=common.get("synthetic") is True)


def _is_yaml(file: Traversable) -> bool:
    return file.name.lower().endswith((".yml", ".yaml")) and not file.name.startswith(".")


def _is_same(file: Traversable, other: Path | None) -> bool:
    return other is not None and isinstance(file, Path) and file.samefile(other)


def _warn_of_strays(regions: list[tuple[Traversable, dict[str, Any]]]) -> None:
    """A copy of default.yml has such a key, and so has a line that has lost its indentation."""
    strays = {key.lower(): (key, file) for file, content in reversed(regions) for key in content}
    for key, file in strays.values():
        if key.lower() != _REGIONAL_MAP.lower():
            warn_about_input(
                f"{file} counts as a region, so its {key} is ignored, as is all that a region "
                f"has outside {_REGIONAL_MAP}."
            )


def _load(file: Traversable) -> dict[str, Any]:
    with file.open("rb") as stream:
        data = stream.read(LARGEST_FILE_KB * 1024 + 1)
    if len(data) > LARGEST_FILE_KB * 1024:
        raise SetupError(f"{file} is larger than {LARGEST_FILE_KB} kB, so it is no region file.")
    try:
        content = yaml.safe_load(data)
    except yaml.reader.ReaderError as error:
        raise not_utf8(file) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SetupError(f"{file} is not plain YAML: {cause}. Correct it.") from error
    return {str(k): v for k, v in content.items()} if isinstance(content, dict) else {}


def _in_lower_case(content: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in content.items()}


def _numbers(
    file: Traversable,
    content: dict[str, Any],
    section: str,
    parameters: dict[str, Parameter],
    unknown: dict[str, Traversable],
) -> Iterator[tuple[str, np.ndarray]]:
    """The parameters that one of a file's maps sets. Other keys are added to `unknown`."""
    entries = content.get(section.lower())
    if not isinstance(entries, dict):
        raise SetupError(f"{file} has no map {section}. Add it, or move the file elsewhere.")
    names = {parameter.key.lower(): name for name, parameter in parameters.items()}
    for key, written in entries.items():
        if (name := names.get(str(key).lower())) is None:
            if str(key).lower() not in map(str.lower, _WITHOUT_EFFECT):
                unknown.setdefault(str(key), file)
            continue
        shape, positive = np.shape(parameters[name].usual or 0), parameters[name].positive
        value = np.array(_as_floats(written, shape))
        if not np.isfinite(value).all() or (positive and value <= 0):
            wanted = " by ".join(map(str, shape)) + " numbers" if shape else "a number"
            wanted += " above 0" * positive
            raise SetupError(f"{file}: {key} is {reprlib.repr(written)}. Give it {wanted}.")
        yield name, value


def _as_floats(written: Any, shape: tuple[int, ...]) -> Any:
    """NaN stands in for whatever does not fit."""
    if shape and isinstance(written, list) and len(written) == shape[0]:
        return [_as_floats(entry, shape[1:]) for entry in written]
    # YAML takes 1e-3 for text.
    if not shape and type(written) in (int, float, str):
        with suppress(ValueError, OverflowError):
            return float(written)
    return np.full(shape, math.nan)


def _require_all(
    file: Traversable, found: dict[str, Any], parameters: dict[str, Parameter], where: str
) -> None:
    if missing := [each.key for name, each in parameters.items() if name not in found]:
        raise SetupError(f"{file} lacks {missing[0]}. Add it to {where}.")
