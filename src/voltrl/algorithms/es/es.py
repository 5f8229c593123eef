"""Evolution strategies."""

import time
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from voltrl.algorithms.es import search
from voltrl.algorithms.es.archive import Archive
from voltrl.algorithms.es.collector import EpisodeResult, PopulationRollout
from voltrl.algorithms.es.data import PopulationBatch, PopulationDataModule, ResultBatch
from voltrl.algorithms.es.search import DSGD, Omega
from voltrl.algorithms.es.settings import ESSettings
from voltrl.algorithms.es.variants import actor_weights, as_vector, noise, set_batch_norms
from voltrl.data.base import DataModule
from voltrl.envs.env_spec import rollout_bytes
from voltrl.envs.spaces import choice_counts
from voltrl.learning.algorithm import Algorithm, require_settings
from voltrl.learning.fine_tuning import Pretrained
from voltrl.objectives.moments import Moments
from voltrl.objectives.ranks import sum_over_ranks
from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.policies.sizes import PolicySize
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.devices import CPU, move, to_device
from voltrl.utils.flat import Flat
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Need, blame

_UPDATES_TO_JUDGE = 30
_WEIGHTS_AT_ONCE = 2**19
_BYTES_PER_RESULT = 200


class ES(Algorithm):
    """Finite differences with delayed returns (Allen, Raisbeck and Lee, 2023), and its relatives.

    Every rank sees every result, does its share of the arithmetic, and takes the same step.
    The critic is left untrained.

    An update in which all perturbations have the same fitness, or both halves of every pair do,
    changes nothing. If a failed worker takes one half of a pair with it, the other is dropped.
    Under `synchronous`, idle steps are not counted.

    It logs these under `es/`, as means over each rollout's updates:

    - `probe_return`, `probe_entropy` and `probe_novelty`, of the batch's perturbations.
    - `eval_return`, `eval_entropy` and `eval_novelty`, which are moving averages over the episodes
      without noise. They trail the policy, so judge a run by `eval/return`.
    - `age` and `age_max` in updates, and the `delayed_share` of results from older weights.
    - The perturbations `dropped` so far, and the updates `skipped`.
    - `step_length`, `seconds`, `omega`, `archive_size`, and the new weights' `novelty`.
    """

    algo: ESSettings
    # Rounding would wipe out much of the noise, and workers have no use for a faster product.
    mixes_precision = False

    def __init__(
        self, algo: ESSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        require_settings(type(self), algo, policy)
        self.algo = algo = algo or ESSettings()
        policy = policy or PolicySettings()
        if policy.critic not in ("auto", "shared"):
            raise SetupError(f"ES trains no critic. Drop policy.critic={policy.critic}.")
        super().__init__(algo, replace(policy, critic="shared"))
        self.omega = Omega(algo.omega_min, algo.omega_max, algo.omega_min, algo=algo)
        self.archive: Archive | None = None
        self._reference: dict[str, TensorDict] = {}
        self._history: dict[int, Tensor] = {}
        """The weights of each recent version. A delayed result is centred on one of them."""
        self._running: dict[str, float] = {}
        """Moving averages and counts, under the names of their metrics."""
        self._saved: dict[str, Any] | None = None
        self._updated_at = time.perf_counter()

    def setup(self, stage: str) -> None:
        if not isinstance(self.data, PopulationDataModule):
            raise SetupError("ES needs a population. Pass a voltrl.PopulationDataModule.")
        self_play = getattr(self.env_data.env, "opponents", None) == ["self"]
        if self_play and self.data.env_spec.zero_sum_metrics:
            raise SetupError(
                "A member that plays both sides of this game always scores 0. "
                "Give ES opponents, as in env.opponents=[random] or [pool]."
            )
        super().setup(stage)
        if not all(hasattr(network, "action_head") for network in self.policy.networks.values()):
            raise SetupError(
                "ES needs voltrl's own action head. Use the network's make_action_head."
            )
        boxes = not any(choice_counts(group.action) for group in self.data.env_spec.groups.values())
        if boxes and self.algo.entropy_weight and not self.algo.sample_actions:
            raise SetupError(
                "A Gaussian's entropy has no effect on greedy play. "
                "Set algo.sample_actions=true, or algo.entropy_weight=0."
            )

    @classmethod
    def fine_tuning_defaults(cls, source: Pretrained) -> Flat:
        return super().fine_tuning_defaults(source) | {"policy.critic": "auto"}

    def start_from(self, source: Pretrained) -> None:
        super().start_from(source)
        for layer in self.policy.modules():
            if isinstance(layer, VirtualBatchNorm):
                # This run's reference states would otherwise change the loaded policy's outputs.
                layer.keeps_outputs = True

    def update_needs(self, data: DataModule, size: PolicySize) -> list[Need]:
        assert isinstance(data, PopulationDataModule)
        algo, of = self.algo, partial(blame, "algo.", self.algo)
        # The history and the archive grow with each update, so only updates that must come count.
        longest = data.env.max_episode_steps or data.evaluation.max_episode_steps
        versions = 1 + (self.total_steps or 0) // (2 * algo.batch_size * longest)
        history, archive = (min(n, versions) for n in (algo.max_delay + 1, algo.archive_size))
        reference = algo.reference_states * self.policy_settings.batch_norm
        novelty = algo.novelty_states * bool(algo.archive_size)
        # Each environment has weights of its own, which the learner copies in order to save them.
        table = size.weights * (1 if data.workers else 2)
        return [
            data.acting_need(table, size.blame),
            Need(history * size.weights, size.blame | of("max_delay"), "device"),
            Need(archive * size.weights, size.blame | of("archive_size"), "device"),
            Need(algo.batch_size * _BYTES_PER_RESULT, of("batch_size")),
            Need(
                rollout_bytes(data.env_spec, 1, max(reference, novelty)),
                of("reference_states" if reference > novelty else "novelty_states"),
            ),
        ]

    def configure_optimizers(self) -> Optimizer:
        self._weights = list(actor_weights(self.policy).values())
        name, arguments = self.algo.optimizer, self.algo.optimizer_kwargs
        kind: Any = DSGD if name == "dsgd" else import_class(name, Optimizer)
        if kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
            raise SetupError(f"{name} needs more than a dense gradient. Use torch.optim.Adam.")
        try:
            return kind(self._weights, lr=self.algo.lr, **arguments)
        except (TypeError, ValueError) as error:
            raise SetupError(f"{name}: {error}. Change algo.optimizer_kwargs.") from error

    def on_train_start(self) -> None:
        if self._saved is None:
            self._begin(cast(PopulationDataModule, self.data))
        else:
            self._continue(self._saved)
        self._updated_at = time.perf_counter()
        super().on_train_start()

    def training_step(self, reports: PopulationBatch, batch_idx: int) -> None:
        self._absorb(reports.of_all_ranks)
        updates = []
        algo = self.algo
        # A worker that is replaced in mid-generation plays its whole share again.
        delay = 0 if algo.synchronous else algo.max_delay
        while batch := reports.queue.take(algo.batch_size, self.version - delay, algo.mirrored):
            updates.append(self._update(batch))
        metrics = self._metrics(move(updates, CPU)) if updates else None
        self.finish_step(reports.env_steps, reports.episodes, metrics)

    def on_train_end(self) -> None:
        if not self.version:
            self.warn_once(
                "No batch of episodes was finished, so nothing was learned. "
                "Raise the budget, or set env.max_episode_steps."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        states, vectors = (self.archive.states, self.archive.vectors) if self.archive else ({}, [])
        checkpoint["voltrl"]["es"] = {
            "omega": self.omega.state_dict(),
            "running": dict(self._running),
            "history": dict(self._history),
            "archive": list(vectors),
            "states": {name: rows.to_dict() for name, rows in states.items()},
            "reference": {name: rows.to_dict() for name, rows in self._reference.items()},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saved = checkpoint["voltrl"]["es"]

    @torch.no_grad()
    def _update(self, batch: ResultBatch) -> dict[str, Any]:
        results, centre = batch.perturbed, self._history[self.version]
        ages = [self.version - result.version for result in results]
        self._adapt(batch.evaluations)
        novelty, omega = self._novelty(results), self.omega.value if self.archive else 0
        kept, fitness = search.fitness_of(results, novelty, omega, self.algo)
        # Equal returns say nothing, and DSGD would take a whole step on their rounding.
        learns = self.warmed_up and bool(fitness.any())
        if learns:
            self._ascend(self._gradient([results[place] for place in kept], fitness))
        self.progress.updates += 1
        self._publish()

        for name, count in {"dropped": batch.dropped, "skipped": not learns}.items():
            self._running[name] = self._running.get(name, 0) + count
        return {
            "probe_return": fmean(result.reward for result in results),
            "probe_entropy": fmean(result.entropy for result in results),
            "probe_novelty": float(novelty.mean()),
            "delayed_share": fmean(age > 0 for age in ages),
            "age": fmean(ages),
            "age_max": max(ages),
            "step_length": (self._history[self.version] - centre).norm(),
        }

    def _metrics(self, updates: list[dict[str, float]]) -> dict[str, float]:
        """The metrics of the updates that one rollout allowed."""
        began, self._updated_at = self._updated_at, time.perf_counter()
        metrics = {
            **self._running,
            **{name: fmean(float(update[name]) for update in updates) for name in updates[0]},
            "age_max": max(update["age_max"] for update in updates),
            "seconds": (self._updated_at - began) / len(updates),
            "omega": self.omega.value,
            "archive_size": len(self.archive.vectors) if self.archive else 0,
        }
        if self.version >= _UPDATES_TO_JUDGE and metrics["skipped"] == self.version:
            self.warn_once(
                "All perturbations have scored alike, so nothing has been learned. Raise "
                "algo.sigma, or in a zero-sum game set env.opponents=[random]."
            )
        often = metrics["dropped"] > self.version * self.algo.batch_size / 2
        if self.version >= _UPDATES_TO_JUDGE and often:
            self.warn_once(
                "A third of the perturbations have been dropped for their age. "
                "Raise algo.batch_size or algo.max_delay, or lower env.num_envs."
            )
        return {f"es/{name}": metric for name, metric in metrics.items()}

    def _adapt(self, evaluations: list[EpisodeResult]) -> None:
        for result in evaluations:
            found = {"return": result.reward, "entropy": result.entropy}
            for name, new in (found | {"novelty": self._running["novelty"]}).items():
                old = self._running.get(f"eval_{name}", new)
                self._running[f"eval_{name}"] = new + self.algo.evaluation_decay * (old - new)
        if evaluations:
            self.omega.adapt(self._running["eval_return"])

    def _novelty(self, results: list[EpisodeResult]) -> Tensor:
        if not self.archive:
            return torch.zeros(len(results), dtype=torch.float64)
        novelty = torch.zeros(len(results), device=self.device)
        for block in self._own_blocks(len(results)):
            novelty[block] = self.archive.novelty(self._played(results[block]))
        return sum_over_ranks(novelty).double().cpu()

    def _gradient(self, results: list[EpisodeResult], fitness: Tensor) -> Tensor:
        centre = self._history[self.version]
        fitness, total = to_device(fitness.float(), self.device), torch.zeros_like(centre)
        for block in self._own_blocks(len(results)):
            played = self._played(results[block])
            if self.algo.estimator == "delayed":
                total += search.delayed_sum(fitness[block], played - centre)
            else:
                total += fitness[block] @ (played - self._centres(results[block])) / self.algo.sigma
        return sum_over_ranks(total) / len(results)

    def _ascend(self, gradient: Tensor) -> None:
        factor = self.omega.step_factor if self.algo.optimizer == "dsgd" else 1
        optimizer = self.scheduled_optimizer(self.algo.lr_schedule, factor)
        parts = gradient.split([weight.numel() for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.grad = torch.empty_like(weight).copy_(-part.view(weight.shape))
        optimizer.step()

    def _publish(self) -> None:
        """Record the present weights as a new version, and offer them to the archive."""
        vector = self._history[self.version] = as_vector(self._weights)
        self._history.pop(self.version - self.algo.max_delay - 1, None)
        for name, states in self._reference.items():
            set_batch_norms(self.policy.networks[name], states.to(self.device))
        self._running["novelty"] = 0.0
        if self.archive:
            self.archive.forget_strategies()
            self._running["novelty"] = float(self.archive.novelty(vector[None]))
            self.archive.offer(vector)

    def _absorb(self, reports: list[PopulationRollout]) -> None:
        random = np.random.default_rng([self.data.seed, self.progress.env_steps])
        for report in reports:
            for name, moments in report.moments.items():
                tensors = {place: [*map(torch.tensor, parts)] for place, parts in moments.items()}
                found = {place: Moments(*x) for place, x in move(tensors, self.device).items()}
                self.add_moments(self.policy.networks[name], found)
            if self.archive:
                self.archive.renew(report.states, random)

    def _begin(self, data: PopulationDataModule) -> None:
        if self.policy_settings.batch_norm:
            self._reference = data.random_states(self.algo.reference_states)
            for name, states in self._reference.items():
                network, every = self.policy.networks[name], torch.arange(len(states))
                rows = (states.to(self.device), every.to(self.device))
                self.add_moments(network, network.observation_moments(*rows))
        if self.algo.archive_size:
            states = data.random_states(self.algo.novelty_states)
            self.archive = Archive(self.policy, self.algo, states)
        self._publish()

    def _continue(self, saved: dict[str, Any]) -> None:
        states, self._reference = (
            {name: TensorDict(rows).auto_batch_size_(1) for name, rows in saved[key].items()}
            for key in ("states", "reference")
        )
        self.omega, self._running = replace(self.omega, **saved["omega"]), dict(saved["running"])
        self._history = {version: v.to(self.device) for version, v in saved["history"].items()}
        if self.algo.archive_size:
            self.archive = Archive(self.policy, self.algo, states)
            self.archive.vectors = [vector.to(self.device) for vector in saved["archive"]]

    def _own_blocks(self, count: int) -> list[slice]:
        """This rank's share of the results, in blocks, since all their weights can be gigabytes."""
        ranks = self.trainer.world_size
        span = ranks * max(_WEIGHTS_AT_ONCE // len(self._history[self.version]), 1)
        return [slice(first, first + span, ranks) for first in range(self.global_rank, count, span)]

    def _centres(self, results: list[EpisodeResult]) -> Tensor:
        return torch.stack([self._history[result.version] for result in results])

    def _played(self, results: list[EpisodeResult]) -> Tensor:
        """[results, weights]: the perturbed weights that played each result's episode."""
        played = self._centres(results)
        for row, result in zip(played, results, strict=True):
            row.add_(
                to_device(noise(result.seed, len(row)), self.device),
                alpha=result.sign * self.algo.sigma,
            )
        return played
