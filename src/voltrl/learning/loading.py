"""An algorithm from a checkpoint, as Lightning's `load_from_checkpoint` gives it."""

import sys
import warnings
from dataclasses import replace
from typing import Any

from voltrl.learning.fine_tuning import Pretrained
from voltrl.plugins import is_installed
from voltrl.policies.stored import Checkpoint, policy_from, stored_policy_settings
from voltrl.settings import AlgoSettings, SetupError
from voltrl.settings.ranges import Settings
from voltrl.utils.imports import class_path, find_object, import_class
from voltrl.utils.trust import require_trust


def algorithm_from(cls: Any, checkpoint: Checkpoint, trust: bool, arguments: dict[str, Any]) -> Any:
    stored = checkpoint["voltrl"]
    arguments = checkpoint.get("hyper_parameters", {}) | arguments
    given = _given(arguments.get("policy"))
    changes = inherited(cls, checkpoint, "policy", arguments.get("policy")) | given
    arguments["policy"] = replace(stored_policy_settings(stored["policy"]), **changes)
    if (algo := arguments.get("algo")) is not None:
        source = Pretrained.of("This checkpoint", checkpoint)
        source.require_network(cls.network_class, cls.__name__)
        shape = source.arguments_for(cls.network_class)
        unset = shape.keys() & vars(algo).keys() - _given(algo).keys()
        arguments["algo"] = replace(algo, **{name: shape[name] for name in unset})
    elif "algo" in stored:
        arguments["algo"] = _settings(cls, stored["algo"], trust)
    else:
        warnings.warn(
            "This checkpoint has the policy but not the algorithm's settings, so those are the "
            "defaults. To train on with others, pass algo=.",
            stacklevel=3,
        )
    algorithm = cls(**arguments)
    algorithm.policy = policy_from(checkpoint, trust or [class_path(cls.network_class)]).train()
    return algorithm


def inherited(
    cls: Any, checkpoint: Checkpoint, section: str, settings: Settings | None
) -> dict[str, Any]:
    """The algorithm's `fine_tuning_defaults` for one section, where `settings` are silent."""
    defaults = cls.fine_tuning_defaults(Pretrained.of("This checkpoint", checkpoint))
    keys = ((*key.split("."), value) for key, value in defaults.items())
    return {name: x for head, name, x in keys if head == section and name not in _given(settings)}


def _given(settings: Settings | None) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings.given_fields()} if settings else {}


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
