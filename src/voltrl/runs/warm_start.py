"""Starting a run from the weights that `init_from` names."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch import Callback, Trainer

from voltrl.envs.env_spec import EnvSpec
from voltrl.learning.algorithm import Algorithm
from voltrl.policies.policy import Policy
from voltrl.policies.stored import (
    load_weights,
    policy_weights,
    read_checkpoint,
    stored_policy_settings,
)
from voltrl.runs.defaults import is_harmless
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.defaults import Command, Flat, defaults_of, flatten
from voltrl.settings.importing import given_object, import_class, is_object


def inherited_settings(config: dict[str, Any], command: Command) -> Flat:
    """The tuned settings that must give way, for the weights that `init_from` names to fit."""
    source, tuned = config["init_from"], command.tuned_in(flatten(config))
    if source is None or not tuned or is_object(source):
        return {}
    stored = read_checkpoint(source)["voltrl"]
    theirs = flatten({"policy": vars(stored_policy_settings(stored["policy"]))})
    del theirs["policy.normalizer_warmup_steps"]
    kind = import_class(config["data"]["init_args"]["env"]["class_path"], EnvSettings)
    if stored["env"]["class_path"].rpartition(".")[2] == kind.__name__:
        env = defaults_of(kind) | stored["env"]["init_args"]
        theirs |= {f"env.{name}": env[name] for name in kind.space_settings}
    return {k: v for k, v in theirs.items() if tuned.get(k, v) != v and is_harmless(v)}


class WarmStart(Callback):
    """Gives a new run the weights and normalisers of another."""

    def __init__(self, run: str, algorithm: Algorithm, given: Collection[str]) -> None:
        self._run, self._given = run, given
        if isinstance(policy := given_object(run), Policy):
            self._weights, settings, self._spec = (
                policy.state_dict(),
                policy.settings,
                policy.env_spec,
            )
        else:
            checkpoint = read_checkpoint(run)
            self._weights = policy_weights(checkpoint)
            settings = stored_policy_settings(checkpoint["voltrl"]["policy"])
            self._spec = EnvSpec.from_plain(checkpoint["voltrl"]["policy"]["env_spec"])
        algorithm.inherit(settings)

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # Each rank has looked `name@latest` up at another moment.
        weights = trainer.strategy.broadcast(self._weights)
        try:
            load_weights(algorithm.policy, weights, f"init_from={self._run}")
        except SetupError:
            # If the spaces differ, that says more than the names of weights do.
            self._spec.require_compatible(algorithm.policy.env_spec)
            raise
        algorithm.data.keep_initial(algorithm.policy)
