"""An algorithm from a checkpoint, as Lightning's `load_from_checkpoint` gives it."""

import sys
import warnings
from typing import Any

from voltrl.plugins import is_installed
from voltrl.policies.stored import Checkpoint, policy_from, stored_policy_settings
from voltrl.settings import AlgoSettings, SetupError
from voltrl.settings.importing import class_path, find_object, import_class
from voltrl.settings.trust import require_trust


def algorithm_from(cls: Any, checkpoint: Checkpoint, trust: bool, arguments: dict[str, Any]) -> Any:
    stored = checkpoint["voltrl"]
    arguments = checkpoint.get("hyper_parameters", {}) | arguments
    arguments.setdefault("policy", stored_policy_settings(stored["policy"]))
    if "algo" not in arguments and "algo" in stored:
        arguments["algo"] = _settings(cls, stored["algo"], trust)
    elif "algo" not in arguments:
        warnings.warn(
            "This checkpoint has the policy but not the algorithm's settings, so those are the "
            "defaults. To train on with others, pass algo=.",
            stacklevel=3,
        )
    algorithm = cls(**arguments)
    algorithm.policy = policy_from(checkpoint, trust or [class_path(cls.network_class)]).train()
    return algorithm


def _settings(cls: Any, stored: dict[str, Any], trust: bool) -> AlgoSettings:
    if stored["lost"]:
        raise SetupError(
            f"{stored['lost'][0]} was an object that a checkpoint cannot hold. Pass algo=."
        )
    path = stored["class_path"]
    require_trust(path, trust or is_installed(path) or path.rpartition(".")[0] in sys.modules)
    settings = import_class(path, AlgoSettings)(**stored["init_args"])
    for path in settings.user_code():
        require_trust(path, trust or is_installed(path))
    meant = find_object(getattr(settings, "module", "")) or cls
    if cls.__module__.startswith("voltrl.") and not (
        issubclass(cls, meant) or issubclass(meant, cls)
    ):
        raise SetupError(f"This checkpoint is not {cls.__name__}'s. Load it with {meant.__name__}.")
    return settings
