"""What the algorithms that learn action values from a buffer of transitions share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from voltrl.collectors.opponents import snapshot
from voltrl.data.base import DataModule
from voltrl.data.buffered import ReplayRollout
from voltrl.data.dataset import DatasetDataModule
from voltrl.data.transitions import TransitionDataModule
from voltrl.learning.batch import Minibatch, Share, TrainBatch
from voltrl.learning.fine_tuning import OTHER_UNITS, Pretrained
from voltrl.learning.gradient import GradientAlgorithm
from voltrl.learning.transition_batch import Anchor, Drawn, TransitionBatch, joined, prepared
from voltrl.objectives.moments import moments_of
from voltrl.objectives.ranks import copy_from_first_rank
from voltrl.policies.network import ActionValueNetwork
from voltrl.policies.sizes import PolicySize
from voltrl.replay.buffer import PriorityUpdates
from voltrl.replay.hindsight import Hindsight
from voltrl.replay.transitions import TransitionBuffer, Transitions
from voltrl.settings import OffPolicySettings, PolicySettings, SetupError
from voltrl.utils.devices import chunks, move
from voltrl.utils.flat import Flat
from voltrl.utils.memory import Need

# So many updates give the critic time to value the actions of the policy that a run starts from.
_ANCHOR_UPDATES = 5000
_USUAL_GAMMA, _LOWEST_GAMMA = 0.99, 0.95
# Under hindsight, `auto` fits so many of the discount's horizons into an episode.
_HORIZONS_IN_AN_EPISODE = 2.5


class _Sample(NamedTuple):
    network: ActionValueNetwork
    target: nn.Module
    drawn: Drawn
    share: Share | None = None
    """The decisions again, for the extensions' losses."""
    set_priorities: Callable[[Tensor], None] | None = None


class OffPolicyAlgorithm(GradientAlgorithm):
    """Learns action values from replayed transitions, with target networks.

    A subclass names its `network_class`, and writes `compute_loss`. One `training_step` makes the
    updates that one rollout has earned.
    """

    algo: OffPolicySettings
    network_class: type[ActionValueNetwork]

    def __init__(self, algo: OffPolicySettings, policy: PolicySettings | None = None) -> None:
        super().__init__(algo, policy)
        self.targets = nn.ModuleList()
        self._copied: list[ActionValueNetwork] = []
        self._anchor_weights: dict[str, Tensor] = {}
        """The weights that the run started from, for as long as `algo.anchor_updates` last."""
        self._anchors: dict[nn.Module, Any] = {}
        self._auto_gamma = _USUAL_GAMMA

    @abstractmethod
    def compute_loss(self, batch: TransitionBatch) -> tuple[Tensor, Tensor]:
        """The number to minimise, and each transition's absolute TD error."""

    def choices_for(self, sample: Drawn) -> Any:
        """Whatever a loss needs that is random or changes between updates, as tensors or None.

        `compute_loss` finds it in its batch. It may be fused, and so cannot make these itself.
        """
        return None

    @property
    def networks(self) -> dict[str, ActionValueNetwork]:
        return cast(dict[str, ActionValueNetwork], self.policy.networks)

    @property
    def gamma(self) -> float:
        return self._auto_gamma if self.algo.gamma == "auto" else self.algo.gamma

    @property
    def hindsight(self) -> Hindsight | None:
        return getattr(self.data, "hindsight", None)

    @property
    def reads_steps_between(self) -> bool:
        """Whether `compute_loss` needs `TransitionBatch.between`."""
        return False

    @property
    def gradient_steps_per_env_step(self) -> float:
        if isinstance(data := self.data, TransitionDataModule):
            # The mean so far would count the warm-up.
            return data.replay.updates_per_step / data.ranks
        return super().gradient_steps_per_env_step

    def make_target(self, network: ActionValueNetwork) -> nn.Module:
        return deepcopy(network.critic).requires_grad_(False)

    def setup(self, stage: str) -> None:
        if stage == "fit" and not isinstance(self.data, TransitionDataModule | DatasetDataModule):
            raise SetupError(f"{type(self).__name__} needs replay. Use TransitionDataModule.")
        super().setup(stage)
        if stage == "fit" and isinstance(self.data, DatasetDataModule):
            self.data.recorded.require("rewards", "episode ends")
        elif stage == "fit" and cast(TransitionDataModule, self.data).has_user_buffer:
            self._use_one_step()
        self._match_targets()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._anchor_weights = checkpoint.get("anchor", {})
        self._auto_gamma = checkpoint.get("gamma", _USUAL_GAMMA)
        if hasattr(self, "policy"):
            self._match_targets()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["gamma"] = self.gamma
        if self._anchor_weights and self.progress.updates < self.algo.anchor_updates:
            checkpoint["anchor"] = self._anchor_weights

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.policy_settings.recurrent != "none":
            self._require_chunks()
        self._anchors = {}
        if self._anchor_weights:
            (frozen := deepcopy(self.policy)).load_state_dict(self._anchor_weights)
            self._anchors = dict(zip(self.policy.groups, frozen.groups, strict=True))
        pairs = zip(self.targets, self.networks.values(), strict=True)
        self._followed = [
            (weight, network.critic.get_parameter(name))
            for target, network in pairs
            for name, weight in target.named_parameters()
        ]
        if not self.progress.updates:
            # Weights to start from have been loaded since the targets were made.
            self._move_targets(1)
            for target, network in zip(self.targets, self.networks.values(), strict=True):
                own = dict(network.critic.named_buffers())
                for name, buffer in target.named_buffers():
                    buffer.copy_(own.get(name, buffer))

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        anchored = source.gives_only_an_actor(cls.network_class)
        own = {"algo.anchor_updates": _ANCHOR_UPDATES} if anchored else {}
        return super().fine_tuning_defaults(source) | own

    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        if source.gives_only_an_actor(self.network_class):
            self.unmatched_rewards = []
        if self.algo.anchor_updates:
            self._anchor_weights = snapshot(self.policy)
        for network in self.networks.values():
            for statistic in (
                network.rewards.samples,
                network.rewards.mean,
                network.rewards.variance,
            ):
                statistic.zero_()
            if not self.algo.normalize_rewards:
                self.convert_values(network, 1 / network.rewards.scale)
                network.rewards.scale.fill_(1)

    @torch.no_grad()
    def convert_values(self, network: ActionValueNetwork, factor: Tensor) -> None:
        """Rescale the values that the network has learned, for rewards `factor` times as large."""
        for weight in network.value_weights():
            weight.mul_(factor)

    def training_step(self, rollout: ReplayRollout, batch_idx: int) -> None:  # type: ignore[override]
        metrics = self.lag(rollout)
        with self.without_autocast():
            self._update_statistics(rollout)
            updates = rollout.updates if self.warmed_up else 0
            if updates and self.hindsight and not self.progress.updates:
                self._fit_gamma_to_episodes()
            if updates and self.unmatched_rewards and self.algo.normalize_rewards:
                self._match_rewards()
            with PriorityUpdates() as self._priorities:
                filled = {name: x for name, x in rollout.buffers.items() if len(x)}
                each = [self._samples(name, buffer, updates) for name, buffer in filled.items()]
                if rollout.recorded is not None:
                    more = (self._samples(name, rollout.recorded, updates) for name in filled)
                    each = [map(_mixed, *pair) for pair in zip(each, more, strict=True)]
                for samples in zip(*each, strict=True):
                    self._update(samples)
        if self.algo.optimizer == "soap":
            # SOAP's matrix products round differently on ranks that use other numbers of threads.
            copy_from_first_rank(list(self.parameters()))
        metrics["replay/transitions"] = sum(map(len, rollout.buffers.values()))
        self.finish_step(rollout.env_steps, rollout.episodes, metrics | self.pop_metrics())

    def on_train_end(self) -> None:
        if not self.progress.updates and isinstance(self.data, TransitionDataModule):
            warmup = self.data.replay.warmup
            self.warn_once(
                f"the run ended before any update. Train longer, or lower replay.warmup={warmup}."
            )

    def update_normalizers(self, groups: list[TrainBatch]) -> None:
        super().update_normalizers(groups)
        for batch in groups:
            reward = self._clipped(batch.at_decisions(batch.steps["reward"])).double()
            rewards = self.networks[batch.group].rewards
            scale = rewards.scale.clone()
            rewards.update(moments_of(reward, pooled=True))
            if batch.group in self.unmatched_rewards or not self.algo.normalize_rewards:
                rewards.scale.copy_(scale)

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        return [*super().update_needs(data, size), Need(size.weights, size.blame, "device")]

    @torch.no_grad()
    def _update_statistics(self, rollout: ReplayRollout) -> None:
        """Extensions see what was collected, also where the normalisers see samples instead."""
        for groups in rollout.statistics:
            batches = self.make_batches(groups)
            for batch in batches:
                batch.is_sample = bool(rollout.groups) and groups is not rollout.groups
            self.update_normalizers(batches)
        if self.extensions and all(x is not rollout.groups for x in rollout.statistics):
            for batch in self.make_batches(rollout.groups):
                self.extensions.update(batch)

    def _fit_gamma_to_episodes(self) -> None:
        """Most goals are never reached, and a long horizon makes their values swamp the others'."""
        if lengths := self.progress.recent.get("length"):
            fitting = 1 - _HORIZONS_IN_AN_EPISODE * self.env_data.env.action_repeat / max(lengths)
            self._auto_gamma = round(min(max(fitting, _LOWEST_GAMMA), _USUAL_GAMMA), 3)

    def _use_one_step(self) -> None:
        """A TorchRL buffer gives single transitions. Only a default `n_step` gives way to that."""
        if self.algo.n_step > 1 and "n_step" in self.algo.given_fields():
            raise SetupError(
                f"algo.n_step={self.algo.n_step} needs each transition's later steps, which a "
                "TorchRL buffer does not sample. Set algo.n_step=1, or leave replay_buffer out."
            )
        self.algo = self._algo_settings = replace(self.algo, n_step=1)

    @property
    def _burn_in(self) -> int:
        # An LMU cannot learn to forget, so replay must fill as much of its window as acting does.
        window = self.policy_settings.memory_steps * (self.policy_settings.recurrent == "lmu")
        return max(self.algo.burn_in, window)

    def _require_chunks(self) -> None:
        obstacles: dict[str, Any] = {"algo.extensions": self.extensions}
        buffers = {}
        if isinstance(data := self.data, TransitionDataModule):
            obstacles |= {"replay_buffer=": data.has_user_buffer, "replay.alpha": data.replay.alpha}
            buffers = data.buffers
        for name in (name for name, given in obstacles.items() if given):
            raise SetupError(
                f"A memory learns from chunks of decisions, and {name} works on single ones. "
                "Leave that out, or set policy.recurrent=none and stack frames."
            )
        for name, buffer in buffers.items():
            if not buffer.is_plain:
                raise SetupError(
                    f"A memory learns from chunks of decisions, and the buffer of {name} has your "
                    "sampling or transform. Leave that out, or set policy.recurrent=none."
                )
        if not all(network.memory_size for network in self.networks.values()):
            raise SetupError(f"{self.network_class.__name__} has no memory. Set its memory_size.")

    def _match_rewards(self) -> None:
        """Give each loaded critic the scale of this task's rewards, once there are any."""
        for name, network in self.networks.items():
            rewards = network.rewards
            if name in self.unmatched_rewards and rewards.root_mean_square > 0:
                self.unmatched_rewards.remove(name)
                factor = rewards.fitting_scale() / rewards.scale
                # A far larger factor means that the rewards have other units, which the new scale
                # undoes. The critic's values are then right as they are.
                if rewards.scale == 1 or 1 / OTHER_UNITS < factor < OTHER_UNITS:
                    self.convert_values(network, factor)
                    self._move_targets(1)
                rewards.scale.copy_(rewards.fitting_scale())

    def _match_targets(self) -> None:
        """Make new targets if the policy has been rebuilt, as for a checkpoint or a Trainer."""
        if self._copied != (networks := list(self.networks.values())):
            self.targets, self._copied = nn.ModuleList(map(self.make_target, networks)), networks

    def _update(self, samples: Sequence[_Sample]) -> None:
        if self._anchors and self.progress.updates < self.algo.anchor_updates:
            samples = [*map(self._anchored, samples)]
        if self.hindsight and self.gamma < 1 and not self.extensions:
            # The policy never follows most goals, so no experience would correct a high value.
            best = max(self.hindsight.best_reward, 0) / (1 - self.gamma)
            most = torch.full((), best, device=self.device)
            samples = [x._replace(drawn=x.drawn._replace(highest_value=most)) for x in samples]
        choices = [self.choices_for(sample.drawn) for sample in samples]
        version = torch.full((), self.version, device=self.device)
        errors = self.minimize(self._loss, samples, choices, version)
        for sample, error in zip(samples, errors, strict=True):
            if sample.set_priorities:
                sample.set_priorities(error)
        self.progress.updates += 1
        if not self.progress.updates % self.algo.target_every:
            self._move_targets(self.algo.tau)

    @torch.no_grad()
    def _anchored(self, sample: _Sample) -> _Sample:
        frozen = self._anchors[sample.network]
        batch = prepared(frozen, sample.target, sample.drawn, None, self._burn_in)
        action = frozen.act(batch.inputs, batch.mask)[0].mode()
        # Squared, so that the hold is let go gently at the end.
        weight = (1 - self.progress.updates / self.algo.anchor_updates) ** 2
        anchor = Anchor(action, torch.full((), weight, device=self.device))
        return sample._replace(drawn=sample.drawn._replace(anchor=anchor))

    def _samples(self, group: str, buffer: TransitionBuffer, count: int) -> Iterator[_Sample]:
        """A group's samples for so many updates."""
        network, n_step = self.networks[group], self.algo.n_step
        target = self.targets[[*self.networks].index(group)]
        if network.memory_size:
            for _ in range(count):
                sizes = (n_step, self.algo.chunk_length, self._burn_in)
                sample, history = buffer.sample_chunks(*sizes)
                drawn = self._drawn(buffer, sample)._replace(history=move(history, self.device))
                yield _Sample(network, target, drawn)
            return
        at_once = 1 if self.extensions else buffer.batches_at_once(n_step)
        for first in range(0, count, at_once):
            if at_once > 1:
                batches = min(at_once, count - first)
                together = self._drawn(buffer, buffer.sample_batches(n_step, batches))
                yield from (_Sample(network, target, x) for x in chunks(together, batches))
                continue
            drawn, share = self._drawn(buffer, sample := buffer.sample(n_step)), None
            if self.extensions:
                reward, share = self._for_extensions(group, buffer, sample)
                drawn = drawn._replace(reward=reward)
            rate = partial(self._priorities.put, buffer, sample.indices[:, 0])
            yield _Sample(network, target, drawn, share, rate)

    def _drawn(self, buffer: TransitionBuffer, sample: Transitions) -> Drawn:
        between = None
        if self.reads_steps_between and sample.valid.shape[1] > 1:
            between = buffer.steps_between(sample).to_dict()
        outcome = (self._clipped(sample.reward), sample.valid, sample.terminated)
        return Drawn(
            *move((sample.steps.to_dict(), *outcome, sample.weights, between), self.device)
        )

    def _for_extensions(
        self, group: str, buffer: TransitionBuffer, sample: Transitions
    ) -> tuple[Tensor, Share]:
        """The sample's rewards with the extensions' added, and its decisions for their losses."""
        windows = sample.as_windows(buffer.steps_between(sample))
        batch = TrainBatch(group, windows, self.networks[group], device=self.device)
        reward = self.compute_rewards(batch, self.algo.reward_clip)[:, :-1]
        first = torch.arange(len(reward), device=self.device) * batch.valid.shape[1]
        return reward, batch.share(first)

    def _loss(
        self, samples: Sequence[_Sample], choices: list[Any], version: Tensor
    ) -> tuple[Tensor, ...]:
        """The groups' summed loss, and then each one's TD errors."""
        losses, errors = [], []
        for (network, target, drawn, share, _), chosen in zip(samples, choices, strict=True):
            size = len(drawn.weights)
            extra = [*self.extensions.losses(Minibatch([share], 1 / size))] if share else []
            loss, error = self.compute_loss(prepared(network, target, drawn, chosen, self._burn_in))
            age = version - drawn.steps["version"][:size]
            self.record(replay_age=age, replay_weight=drawn.weights)
            losses.append(reduce(torch.add, [each.mean() for each in extra], loss))
            errors.append(error)
        return reduce(torch.add, losses), *errors

    def _clipped(self, reward: Tensor) -> Tensor:
        clip = self.algo.reward_clip
        return reward.clamp(-clip, clip) if clip else reward

    @torch.no_grad()
    def _move_targets(self, share: float) -> None:
        if self._followed:
            targets, trained = zip(*self._followed, strict=True)
            torch._foreach_lerp_(targets, trained, share)


def _mixed(own: _Sample, recorded: _Sample) -> _Sample:
    """One batch of the run's own transitions and recorded ones. Only its own have priorities."""
    rate, size = own.set_priorities, len(own.drawn.weights)
    return own._replace(
        drawn=joined(own.drawn, recorded.drawn),
        set_priorities=rate and (lambda errors: rate(errors[:size])),
    )
