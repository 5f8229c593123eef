"""Where the YAML files of groups and tuned settings are."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)
