"""Starting a run from the weights that `init_from` names."""

import os
from dataclasses import asdict

from lightning.pytorch import Callback, Trainer

from voltrl.learning.algorithm import Algorithm
from voltrl.learning.fine_tuning import Pretrained
from voltrl.policies.policy import Policy
from voltrl.policies.stored import read_checkpoint
from voltrl.runs.resolver import Command
from voltrl.runs.stored import require_no_wrappers
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.flat import Flat, defaults_of, flatten
from voltrl.utils.imports import given_object, import_class
from voltrl.utils.trust import require_trust


def inherited_settings(command: Command) -> Flat:
    """What the run takes from `init_from` in place of defaults and tuned settings."""
    config = command.config
    if config["init_from"] is None:
        return {}
    source, settings = _pretrained(config["init_from"]), flatten(config)
    module = import_class(config["model"]["class_path"], Algorithm)
    source.require_network(module.network_class, module.__name__)
    policy = source.settings
    in_memory = _policy_in(config["init_from"]) is not None
    if policy.has_own_encoder and "policy.encoder" not in command.chosen:
        require_trust(policy.encoder, in_memory, "name it as policy.encoder")

    if "env.wrappers" not in command.chosen and settings.get("env.wrappers") == []:
        require_no_wrappers(source.env, "init_from")

    # The algorithm merges the encoder's arguments, since a command has no keys for them.
    theirs = {f"policy.{k}": v for k, v in asdict(policy).items() if k != "encoder_kwargs"}
    if source.gives_only_an_actor(module.network_class):
        del theirs["policy.critic"]
    theirs |= _space_settings(source, config["data"]["init_args"]["env"]["class_path"])
    theirs = {key: value for key, value in theirs.items() if key not in command.chosen}
    # Fine-tuning's defaults beat the presets too, whose values are meant for a new policy.
    theirs |= {k: v for k, v in module.fine_tuning_defaults(source).items() if k not in command.own}
    return {key: value for key, value in theirs.items() if settings.get(key, value) != value}


class WarmStart(Callback):
    """Gives a new run the weights and normalisers of another."""

    def __init__(self, run: str, algorithm: Algorithm) -> None:
        self._source = _pretrained(run)
        algorithm.shape_for(self._source.settings)

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # Each rank has looked `name@latest` up at another moment.
        algorithm.start_from(trainer.strategy.broadcast(self._source))
        algorithm.env_data.keep_initial(algorithm.policy)


def _policy_in(init_from: str) -> Policy | None:
    """The policy, if the program has passed a `Policy` or a `Run`, and None for a path."""
    given = given_object(init_from)
    policy = getattr(given, "policy", given)
    if isinstance(policy, Policy):
        return policy
    if not isinstance(given, str | os.PathLike):
        raise SetupError(
            f"init_from cannot take a {type(given).__name__}. Give a run, its policy or a path."
        )
    return None


def _pretrained(init_from: str) -> Pretrained:
    source = _policy_in(init_from) or read_checkpoint(init_from)
    return Pretrained.of(f"init_from={init_from}", source)


def _space_settings(source: Pretrained, env_class: str) -> Flat:
    """The source's `env.` settings that decide what its network is shown and may do."""
    kind = import_class(env_class, EnvSettings)
    if not source.env or source.env["class_path"].rpartition(".")[2] != kind.__name__:
        return {}
    env = defaults_of(kind) | source.env["init_args"]
    return {f"env.{name}": env[name] for name in kind.space_settings}
