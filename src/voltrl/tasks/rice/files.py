"""Reading and writing the competition's region files, and reading submission archives.

- default.yml holds the maps `_DICE_CONSTANT` and `_RICE_CONSTANT`. Every other .yml or .yaml file
  is one region, whose `_RICE_CONSTANT` overrides the default one.
- Regions are numbered by their file names sorted as text, so 11.yml comes before 2.yml.
- A world has 2 to 1,000 regions, and a file up to 64 kB. A key that is unknown, repeated or outside
  its map is refused.
- `xeta`, `xe_0`, `xq_0`, `xmu_0`, `xT_2x`, `xscale_1` and `xscale_2` have no effect, as in the
  competition's simulator. `xT_AT_0` and `xT_LO_0` must be the same in every region.
"""

import math
import reprlib
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from voltrl.settings import SetupError
from voltrl.tasks.rice.world import GLOBAL, MOST_REGIONS, REGIONAL, Parameter, World
from voltrl.utils.errors import suggest
from voltrl.utils.reading import as_text, parse_yaml, read_json, read_text, upgraded

LARGEST_FILE_KB = 64
MOST_PERIODS = 1000
_GLOBAL_MAP, _REGIONAL_MAP, _SYNTHETIC = "_DICE_CONSTANT", "_RICE_CONSTANT", "synthetic"
# The competition's default.yml has these, and its simulator does not use them either.
_WITHOUT_EFFECT = ("xeta", "xe_0", "xq_0", "xmu_0", "xT_2x", "xscale_1", "xscale_2")
_SAME_IN_ALL_REGIONS = ("air_temperature", "ocean_temperature")


class _Entry(NamedTuple):
    """One key of a YAML map as it was written, with its line and its value."""

    key: str
    line: int
    value: Any


class _Loader(yaml.CSafeLoader):
    """Makes a map into `_Entry`s by their keys in lower case, and leaves scalars as text.

    YAML's own rules would take 1e-3 for text, 010 for 8, and the later of two equal keys.
    """

    def text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def entries(self, node: yaml.MappingNode) -> dict[str, _Entry]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).lower()) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} comes twice", key.start_mark)
            seen.add(name)
        self.flatten_mapping(node)
        found = (
            _Entry(str(key.value)[:40], key.start_mark.line + 1, self.construct_object(value, True))
            for key, value in node.value
        )
        return {entry.key.lower(): entry for entry in found}


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.entries)
for _kind in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.text)


def read_world(path: Path, defaults: Path | None = None) -> World:
    """The world in a folder or a submission. `defaults` replaces the folder's default.yml."""
    if defaults is not None and not defaults.is_file():
        raise SetupError(f"env.region_defaults={defaults} is not a file. Name a default.yml.")
    if path.suffix.lower() == ".zip":
        with _open_submission(path) as root:
            return _read_folder(root / WORLD_FOLDER, defaults)
    try:
        world = _read_folder(path, defaults)
    except OSError as error:
        raise SetupError(
            f"Cannot read env.regions={path}: {error}. Name a folder of region files."
        ) from error
    for name in _SAME_IN_ALL_REGIONS:
        if np.ptp(world.values[name]):
            raise SetupError(
                f"The regions of {path} differ in {REGIONAL[name].key}, but they share one "
                "climate. Set it only in default.yml."
            )
    return world


def world_files(world: World) -> dict[str, str]:
    """The names and texts of files that `read_world` reads as this very world."""
    constants = {each.key: world.values[name].tolist() for name, each in GLOBAL.items()}
    files = {"default.yml": {_SYNTHETIC: world.synthetic, _GLOBAL_MAP: constants}}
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
    common = _load(default, (_GLOBAL_MAP, _REGIONAL_MAP, _SYNTHETIC))
    values = dict(_numbers(default, common, _GLOBAL_MAP, GLOBAL))
    _require_all(default, values, GLOBAL, f"its {_GLOBAL_MAP}")
    if values["periods"] % 1 or values["periods"] > MOST_PERIODS:
        raise SetupError(f"{default}: xN needs a whole number of periods, up to {MOST_PERIODS:,}.")
    has_usual = _REGIONAL_MAP.lower() in common
    usual = dict(_numbers(default, common, _REGIONAL_MAP, REGIONAL)) if has_usual else {}
    rows = []
    for file in regions:
        given = _numbers(file, _load(file, (_REGIONAL_MAP,)), _REGIONAL_MAP, REGIONAL)
        rows.append(usual | dict(given))
        _require_all(file, rows[-1], REGIONAL, f"its {_REGIONAL_MAP}, or to that of {default.name}")
    values |= {name: np.array([row[name] for row in rows]) for name in REGIONAL}
    return World(values, synthetic=_SYNTHETIC in common and common[_SYNTHETIC].value == "true")


def _is_yaml(file: Traversable) -> bool:
    if (name := file.name.lower()).startswith("."):
        return False
    # Notepad adds .txt to a name, and Explorer hides it.
    if name.endswith((".yml.txt", ".yaml.txt")):
        raise SetupError(f"{file} would be left out. Drop .txt from its name, or move it away.")
    return name.endswith((".yml", ".yaml"))


def _is_same(file: Traversable, other: Path | None) -> bool:
    return other is not None and isinstance(file, Path) and file.samefile(other)


def _load(file: Traversable, keys: Collection[str]) -> dict[str, _Entry]:
    """A YAML file's entries. It is refused if it has other keys than these at its top."""
    with file.open("rb") as stream:
        data = stream.read(LARGEST_FILE_KB * 1024 + 1)
    if len(data) > LARGEST_FILE_KB * 1024:
        raise SetupError(f"{file} is larger than {LARGEST_FILE_KB} kB, so it is no region file.")
    content = parse_yaml(as_text(data, file), file, _Loader)
    content = content if isinstance(content, dict) else {}
    for name, entry in content.items():
        if name not in map(str.lower, keys):
            raise SetupError(
                f"{file}, line {entry.line}: {entry.key} is not one of {', '.join(keys)}. "
                "Indent a constant under its map, or move a file that is no region elsewhere."
            )
    return content


def _numbers(
    file: Traversable, content: dict[str, _Entry], section: str, parameters: dict[str, Parameter]
) -> Iterator[tuple[str, np.ndarray]]:
    """The parameters that one of a file's maps sets."""
    found = content.get(section.lower())
    if found is None or not isinstance(found.value, dict):
        raise SetupError(f"{file} has no map {section}. Add it, or move the file elsewhere.")
    names = {parameter.key.lower(): name for name, parameter in parameters.items()}
    for key, line, written in found.value.values():
        if key.lower() in map(str.lower, _WITHOUT_EFFECT):
            continue
        if (name := names.get(key.lower())) is None:
            hint = suggest(key, (parameter.key for parameter in parameters.values()))
            raise SetupError(
                f"{file}, line {line}: {section} has no {key}. Correct or delete it. {hint}"
            )
        shape, positive = np.shape(parameters[name].usual or 0), parameters[name].positive
        value = np.array(_as_floats(written, shape))
        if not np.isfinite(value).all() or (positive and value <= 0):
            wanted = " by ".join(map(str, shape)) + " numbers" if shape else "a number"
            wanted += " above 0" * positive
            raise SetupError(
                f"{file}, line {line}: {key} is {reprlib.repr(written)}. Give it {wanted}."
            )
        yield name, value


def _as_floats(written: Any, shape: tuple[int, ...]) -> Any:
    """Text as numbers in this shape, with NaN for whatever does not fit."""
    if shape and isinstance(written, list) and len(written) == shape[0]:
        return [_as_floats(entry, shape[1:]) for entry in written]
    if not shape and isinstance(written, str):
        with suppress(ValueError):
            return float(written)
    return np.full(shape, math.nan)


def _require_all(
    file: Traversable, found: dict[str, Any], parameters: dict[str, Parameter], where: str
) -> None:
    if missing := [each.key for name, each in parameters.items() if name not in found]:
        raise SetupError(f"{file} lacks {missing[0]}. Add it to {where}.")


# Submissions, which may come from strangers

DESCRIPTION_FILE, PROTOCOL_FILE, WORLD_FOLDER = "submission.json", "protocol.py", "world/"
_TEXTS = (DESCRIPTION_FILE, PROTOCOL_FILE, WORLD_FOLDER)
_LARGEST_TEXT_MB = 1


@contextmanager
def _open_submission(path: Path) -> Iterator[zipfile.Path]:
    """The root of a submission, once its format and the sizes of its texts have been checked."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                is_text = member.filename.startswith(_TEXTS)
                if is_text and member.file_size > _LARGEST_TEXT_MB * 2**20:
                    raise zipfile.BadZipFile(f"{member.filename} is past {_LARGEST_TEXT_MB} MB")
            root = zipfile.Path(archive)
            if not (root / DESCRIPTION_FILE).is_file():
                raise zipfile.BadZipFile(f"it has no {DESCRIPTION_FILE}")
            upgraded("submission", read_json(root / DESCRIPTION_FILE), path)
            yield root
    # EOFError is for a member that is cut short, and RuntimeError for one that is encrypted.
    except (OSError, KeyError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SetupError(
            f"Cannot read the submission {path}: {error}. Make it again with `voltrl rice submit`."
        ) from error


def read_source(path: Path) -> str:
    """The source code in a .py file, or that of the protocol in a submission."""
    if path.suffix.lower() == ".py":
        return read_text(path)
    with _open_submission(path) as root:
        return read_text(root / PROTOCOL_FILE)
