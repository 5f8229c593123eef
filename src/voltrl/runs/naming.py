"""Which folder a run gets."""

import hashlib
import json
from pathlib import Path
from typing import Any

from voltrl.settings.keys import flatten
from voltrl.settings.run import BUDGETS

IN_NO_HASH = ("seed", "run_dir", "name", "worker.ray_address", *BUDGETS)


def path_of(config: dict[str, Any]) -> Path:
    return Path(config["run_dir"] or default_path(config, Path("lightning_logs"))).expanduser()


def default_path(config: dict[str, Any], home: Path) -> Path:
    flat = flatten(config | {"command": {}})
    settings = {key: value for key, value in flat.items() if key not in IN_NO_HASH}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return home / f"{config['name'] or 'run'}-{digest[:8]}" / f"seed{config['seed']}"
