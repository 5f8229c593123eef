"""A trained policy as the start of new training.

- The new run also takes the source's `algo.dueling`, `algo.squash_mean`, `algo.critic_form` and
  `algo.critic_hidden`. A setting that is given is obeyed, or refused if the actor's weights would
  not fit. A critic of another shape starts untrained.
- Actions need the same bounds and options. Gymnasium's `RescaleAction` can give the old bounds.
- `policy.initial_std`, `algo.initial_temperature` and `algo.initial_epsilon` set exploration anew.
  Other `policy.initial_logits` than the source's start the last layer anew.
- In one rollout, an observation's mean moves by at most the learning rate times the gradient steps
  so far, in standard deviations. During `policy.normalizer_warmup_steps` it moves freely.
- The critic keeps its values, also under another `algo.reward_scale`. If the first rewards are over
  ten times larger or smaller than it is used to, they are taken to be in other units, and its
  statistics start again.
"""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor

from voltrl.envs.env_spec import EnvSpec
from voltrl.plugins import is_installed
from voltrl.policies.heads import BoxHead, DiscreteHead
from voltrl.policies.network import ActionValueNetwork, ActorCritic, Network
from voltrl.policies.policy import Policy
from voltrl.policies.stored import Checkpoint, policy_weights, stored_policy_settings
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.imports import import_class

Weights = dict[str, Tensor]

OTHER_UNITS = 10
"""Rewards that are this many times larger or smaller than a critic is used to are in other units.
Within that, the difference may only be between a new policy and a trained one.
"""
# These settings shape no layer, so they are never the reason that weights do not fit.
_NOT_OF_THE_SHAPE = ("initial_std", "initial_logits", "normalizer_warmup_steps")


class Pretrained(NamedTuple):
    """A trained policy's weights and description. The code that these name is not imported."""

    name: str
    """The policy's name in error messages."""
    weights: Weights
    description: dict[str, Any]
    """The result of `Policy.describe`."""
    env: dict[str, Any] | None
    """The settings of the environment that it was trained on, if they are known."""

    @classmethod
    def of(cls, name: str, source: Policy | Checkpoint) -> "Pretrained":
        if isinstance(source, Policy):
            return cls(name, source.state_dict(), source.describe(), source.run_settings.get("env"))
        stored = source["voltrl"]
        return cls(name, policy_weights(source), stored["policy"], stored["env"])

    @property
    def settings(self) -> PolicySettings:
        return stored_policy_settings(self.description)

    def arguments_for(self, network: type[Network]) -> dict[str, Any]:
        """The stored `network_args` that this class takes. Any others could name code to import."""
        names = inspect.signature(network).parameters
        return {k: v for k, v in self.description.get("network_args", {}).items() if k in names}

    def gives_only_an_actor(self, needed: type[Network]) -> bool:
        """Whether the network is of another family, of which `needed` can take the actor."""
        own = self._network_class
        if own is None or not (needed.actor_names and issubclass(own, ActorCritic)):
            return False
        values_actions = [issubclass(kind, ActionValueNetwork) for kind in (own, needed)]
        return not issubclass(needed, ActorCritic) or values_actions[0] != values_actions[1]

    def require_network(self, needed: type[Network], algorithm: str) -> None:
        """Refuse the network of another family of algorithms, unless its actor can be taken."""
        own = self._network_class
        if own is None or issubclass(own, needed) or issubclass(needed, own):
            return
        if not self.gives_only_an_actor(needed):
            raise SetupError(
                f"{self.name} has the layers of {own.__name__}, and {algorithm} needs those of "
                f"{needed.__name__}. Choose an algorithm of the kind that trained it, or clone it "
                "and start from the clone."
            )

    def load_into(self, policy: Policy) -> None:
        """Load the weights. A critic of another shape is skipped, as the actor does not need it."""
        trained = [*EnvSpec.from_plain(self.description["env_spec"]).groups.values()]
        for network, place in zip(
            policy.networks.values(), self._places(policy.env_spec), strict=True
        ):
            prefix, own = f"groups.{place}.", network.state_dict()
            theirs = {
                name.removeprefix(prefix): weight
                for name, weight in self.weights.items()
                if name.startswith(prefix)
            }
            if trained[place].inferred and trained[place].action != network.group.action:
                theirs |= _with_bounds(theirs, trained[place].action, network.group.action)
            if self.gives_only_an_actor(type(network)):
                theirs = _with_actor(theirs, own, network.actor_names)
            elif isinstance(network, ActorCritic) and _misfits(theirs, own):
                theirs = _keeping(theirs, own, network.critic_names([*theirs, *own]))
            if misfits := _misfits(theirs, own):
                raise self._refusal(policy, misfits[0])
            if policy.settings.initial_logits not in ([], self.settings.initial_logits):
                heads = (f"{k}." for k, x in network.named_modules() if isinstance(x, DiscreteHead))
                prefixes = tuple(heads)
                theirs = _keeping(theirs, own, [k for k in own if k.startswith(prefixes)])
            network.load_state_dict(theirs)

    @property
    def _network_class(self) -> type[Network] | None:
        """None if knowing it would mean importing a user's code."""
        if (path := self.description.get("network")) is None:
            return ActorCritic
        return import_class(path, Network) if is_installed(path) else None

    def _places(self, spec: EnvSpec) -> list[int]:
        """For each group, the index of its stored network: by name, or else by position."""
        trained = EnvSpec.from_plain(self.description["env_spec"])
        if len(trained.groups) == len(spec.groups) and not trained.groups.keys() & spec.groups:
            renamed = dict(zip(spec.groups, trained.groups.values(), strict=True))
            trained = replace(trained, groups=renamed)
        trained.require_compatible(spec)
        return [list(trained.groups).index(name) for name in spec.groups]

    def _refusal(self, policy: Policy, misfit: str) -> SetupError:
        def settings_in(description: Mapping[str, Any]) -> dict[str, Any]:
            own = asdict(stored_policy_settings(dict(description))).items()
            arguments = description.get("network_args", {}).items()
            return {f"policy.{k}": v for k, v in own if k not in _NOT_OF_THE_SHAPE} | {
                f"algo.{k}": v for k, v in arguments if not k.startswith("initial_")
            }

        theirs, ours = settings_in(self.description), settings_in(policy.describe())
        differing = [f"{k}={v}" for k, v in theirs.items() if ours.get(k, v) != v]
        if differing:
            return SetupError(
                f"{self.name} has a network of another shape, with {' and '.join(differing)}. "
                "Use those values, or train from the start."
            )
        return SetupError(
            f"{self.name} has a network of another shape, at {misfit}. Use the algorithm, the "
            "encoder's code and the types of observation that it was trained with."
        )


def _misfits(theirs: Weights, own: Weights) -> list[str]:
    shapes = ({(name, weight.shape) for name, weight in each.items()} for each in (theirs, own))
    return sorted(name for name, _ in set.symmetric_difference(*shapes))


def _keeping(theirs: Weights, own: Weights, names: Collection[str]) -> Weights:
    kept = {name: weight for name, weight in own.items() if name in names}
    return {name: weight for name, weight in theirs.items() if name not in names} | kept


def _with_actor(theirs: Weights, own: Weights, names: Collection[tuple[str, str]]) -> Weights:
    """`own`, with their actor and the statistics of its inputs."""
    kept = {k: x for k, x in own.items() if not k.startswith(tuple(ours for _, ours in names))}
    kept |= {k: x for k, x in theirs.items() if k.startswith("inputs.") and k in own}
    for begins, ours in names:
        kept |= {
            ours + k.removeprefix(begins): x for k, x in theirs.items() if k.startswith(begins)
        }
    return kept


def _with_bounds(weights: Weights, before: Any, now: Any) -> Weights:
    """A Box's head that chooses the same actions, once its bounds are the environment's."""
    if not isinstance(before, Box):
        raise SetupError(
            f"The policy's actions, {before}, came from its data, and this run has {now}. "
            "Train it on its data with this environment given."
        )
    with torch.random.fork_rng(devices=[]):
        old, new = BoxHead(1, before, 1), BoxHead(1, now, 1)
    width = new.half_width.where(new.half_width > 0, 1)
    factor, shift = (old.half_width / width).float(), ((old.centre - new.centre) / width).float()
    weight, bias, log_std = (
        f"action_head.{x}" for x in ("linear.weight", "linear.bias", "log_std")
    )
    return {
        weight: weights[weight].cpu() * factor[:, None],
        bias: weights[bias].cpu() * factor + shift,
        log_std: weights[log_std].cpu() + factor.where(factor > 0, 0.1).log(),
    }
