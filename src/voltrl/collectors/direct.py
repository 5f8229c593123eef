"""The acting loop, as a TorchRL collector that steps its environments in this process."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import BaseCollector

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.policies.actor import Actor, Player
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, DEVICE_KEYS, move, on_host, tensors_in

TRAJECTORY_IDS = ("collector", "traj_ids")
_INPUT_KEYS = ("observation", "shared", "state", "action_mask")


class PolicyCollector(BaseCollector):
    """The base of voltrl's TorchRL collectors, which give batches [envs, steps] without end.

    Each batch is collected with the weights that the policy has when the batch is requested.
    """

    total_frames = -1
    postproc: Callable[[TensorDictBase], TensorDictBase] | None = None
    """A function through which iterating passes each batch. Training's rollouts skip it."""

    def __init__(self, policy: Policy | None, frames_per_batch: int) -> None:
        super().__init__()
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        self.closed, self._policy = False, policy
        # TorchRL's `stats` reads the counts under these names.
        self._frames, self._iter = 0, -1

    @cached_property
    def policy(self) -> nn.Module | None:
        """The policy as a TensorDict module, or None if a function acts."""
        return self._policy and self._policy.as_tensordict_module()

    @property
    def frames(self) -> int:
        """The environment steps that have been collected."""
        return self._frames

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            batch = self._finish(self.rollout())
            yield batch if self.postproc is None else self.postproc(batch)

    def rollout(self) -> TensorDict:
        """The next steps [envs, steps], without the labels that iterating adds."""
        self._require_open()
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        steps = self._take_steps()
        self._frames, self._iter = self._frames + self.frames_per_batch, self._iter + 1
        self._record_stepped_frames(self.frames_per_batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(steps)
        return steps

    def update_policy_weights_(
        self, policy_or_weights: Any = None, *, weights: Any = None, policy: Any = None, **more: Any
    ) -> None:
        """Copy the given weights into the policy. With none, there is nothing to bring up to date.

        The source may be a `Policy`, its TensorDict module, or the weights of either as a
        TensorDict or a state dict.
        """
        sources = [each for each in (policy_or_weights, weights, policy) if each is not None]
        unknown = [k for k, x in more.items() if x is not None and (k, x) != ("model_id", "policy")]
        if unknown or len(sources) > 1:
            raise SetupError(
                f"This collector has one policy for all its workers, so it cannot take "
                f"{unknown[0] if unknown else 'several sets of weights'}. Give one set of weights."
            )
        if sources:
            self._load_weights(sources[0])

    def receive_weights(self, policy_or_weights: Any = None, **sources: Any) -> None:
        self.update_policy_weights_(policy_or_weights, **sources)

    def state_dict(self) -> OrderedDict:
        """The weights, the counts, the actor's state and the environments' if they can save it."""
        self._require_open()
        weights = {} if self._policy is None else self._policy.state_dict()
        counts = {"frames": self._frames, "iter": self._iter}
        return OrderedDict(policy_state_dict=weights, **counts, **self._acting_state())

    def load_state_dict(self, state_dict: OrderedDict) -> None:
        """Environments that could not save their state begin new episodes."""
        self._require_open()
        self._load_acting_state(state_dict)
        if state_dict["policy_state_dict"]:
            self._load_weights(state_dict["policy_state_dict"])
        self._frames, self._iter = state_dict["frames"], state_dict["iter"]
        self._load_progress_state_dict({"stepped_frames": self._frames})

    @abstractmethod
    def _take_steps(self) -> TensorDict: ...

    @abstractmethod
    def _acting_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _load_acting_state(self, state: dict[str, Any]) -> None: ...

    def _finish(self, steps: TensorDict) -> TensorDict:
        """A rollout in the form in which iterating gives it."""
        return steps.refine_names(..., "time")

    def _load_weights(self, source: Any) -> None:
        source = source.state_dict() if isinstance(source, nn.Module) else source
        source = source.flatten_keys(".") if isinstance(source, TensorDictBase) else source
        entries = source.items() if isinstance(source, Mapping) else ()
        given = {key.removeprefix("policy."): value for key, value in entries}
        own = {} if self._policy is None else self._policy.state_dict()
        fits = all(key in given and given[key].shape == x.shape for key, x in own.items())
        if self._policy is None or not fits:
            raise SetupError(
                "These weights do not fit the collector's policy. Give a voltrl Policy with the "
                "same settings, or its state_dict."
            )
        self._policy.load_state_dict({key: given[key] for key in own})

    def _require_open(self) -> None:
        if self.closed:
            raise SetupError("This collector has been shut down, and cannot be used again.")


class DirectCollector(PolicyCollector):
    """Gives the same batches as TorchRL's `Collector`, but makes one TensorDict for each batch.

    Making two at every step takes longer than a small network and a fast simulator together. If
    the environments or the actor are on a device, a batch has its `DEVICE_KEYS` there and all its
    other entries on the host. Making the collector resets the environments.

    Args:
        player: it is given nested dicts if it has a true `takes_dicts`, and otherwise a TensorDict.
        steps: of each environment, in one batch.
        policy: the policy whose weights the player uses. By default it is an `Actor`'s own.
    """

    def __init__(
        self, env: BatchedEnv, player: Player, steps: int, policy: Policy | None = None
    ) -> None:
        self._actor = player if isinstance(player, Actor) else None
        super().__init__(policy or getattr(self._actor, "policy", None), env.num_envs * steps)
        self.env, self.steps, self._player = env, steps, player
        self._trajectories, self._env_is_open = 0, True
        self.reset()

    def reset(self) -> None:
        """Begin a new episode in every environment that has begun one."""
        self._require_open()
        self._view: Tree = self.env.reset().to_dict()
        self._open_ids: tuple[int, Tensor] | None = None
        """The count of frames after the latest labelled batch, and the trajectory ids then."""

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the sampling of actions, and begin new episodes. Returns the next seed to use."""
        self._require_open()
        following = self.env.set_seed(seed, static_seed)
        if self._actor is not None:
            self._actor.set_seed(seed)
        self.reset()
        return following

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self.closed = True
        if close_env and self._env_is_open:
            self._env_is_open = False
            with nullcontext() if raise_on_error else suppress(Exception):
                self.env.close()

    @torch.no_grad()
    def _take_steps(self) -> TensorDict:
        env, actor, steps, inputs = self.env, self._actor, [], []
        on_device = env.tensor_device != CPU or (actor is not None and actor.device != CPU)
        act = self._player if getattr(self._player, "takes_dicts", False) else self._act_on_dicts
        numpy: Any = nullcontext({})
        if actor and not on_device:
            numpy = actor.using_numpy(self.steps, env.takes_arrays)
        with numpy as records:
            for _ in range(self.steps):
                if on_device:
                    inputs.append(inputs_of(self._view))
                step = act(self._view)
                step["next"], self._view = env.step_and_restart(step)
                if on_device and actor:
                    # The learner can reuse the copies that the actor has made on its device.
                    update(step, inputs_of(actor.inputs))
                steps.append(step)
        rollout = stacked(steps)
        update(rollout, records)
        if on_device:
            rollout = self._placed(rollout, inputs)
        return env.as_tensordict(rollout, self.steps)

    def _act_on_dicts(self, view: Any) -> Any:
        step = self._player(self.env.as_tensordict(view))
        plain = step.to_dict()
        for name in self.env.env_spec.groups:
            # An action of several parts stays a TensorDict.
            plain[name]["action"] = step[name, "action"]
        return plain

    def _placed(self, rollout: Tree, inputs: list[Tree]) -> Tree:
        """Move a rollout's flags to the host, and add `finite`, which is true if it has no NaN."""
        env = self.env
        # Sum the environments' own copies, so that nothing comes back from the actor's device.
        made = inputs if env.tensor_device == CPU else inputs_of(rollout)
        arrays = tensors_in([made, inputs_of(rollout["next"])])
        sums = [move(x.sum(), env.tensor_device) for x in arrays if x.is_floating_point()]
        finite = torch.stack(sums or [torch.zeros(())]).isfinite().all()
        rollout["finite"] = finite.expand(env.num_envs, self.steps)
        update(rollout, move(flags_of(rollout), CPU))
        return on_host(rollout) if self._actor and self._actor.device == CPU else rollout

    def _finish(self, steps: TensorDict) -> TensorDict:
        """Number the trajectories, as TorchRL's samplers of slices expect."""
        done = steps["next", "done"]
        frames, ids = self._open_ids or (None, torch.zeros(len(done), dtype=torch.int64))
        is_new = frames != self._frames - self.frames_per_batch
        starts = torch.cat([torch.full_like(done[:, :1], is_new), done], 1)
        # New ids rise with time, so the running maximum is each environment's current id.
        fresh = self._trajectories + starts.T.flatten().cumsum(0).view_as(starts.T).T - 1
        ids = fresh.where(starts, ids[:, None]).cummax(1).values
        self._trajectories += int(starts.sum())
        self._open_ids = self._frames, ids[:, -1]
        return super()._finish(steps.exclude("finite").set(TRAJECTORY_IDS, ids[:, :-1].clone()))

    def _acting_state(self) -> dict[str, Any]:
        player = self._player.state_dict() if hasattr(self._player, "state_dict") else {}
        return {"env_state_dict": self.env.state_dict(), "player": player}

    def _load_acting_state(self, state: dict[str, Any]) -> None:
        if state["env_state_dict"] is not None:
            self.env.load_state_dict(state["env_state_dict"])
        if hasattr(self._player, "load_state_dict"):
            self._player.load_state_dict(state["player"])
        self.reset()


def inputs_of(step: Tree) -> Tree:
    """The observations and action masks in a step."""
    return {
        key: part if key in DEVICE_KEYS else inputs_of(part)
        for key, part in step.items()
        if key in _INPUT_KEYS
        or (isinstance(part, dict) and key not in (*DEVICE_KEYS, "next", "metrics"))
    }


def flags_of(step: Tree) -> Tree:
    """The entries of a step that belong on the host: all but the `DEVICE_KEYS`."""
    return {
        key: flags_of(part) if isinstance(part, dict) and key != "metrics" else part
        for key, part in step.items()
        if key not in DEVICE_KEYS
    }


def update(step: Tree, changes: Tree) -> None:
    """`dict.update` for nested dicts. An observation of several parts is replaced as a whole."""
    for key, part in changes.items():
        if isinstance(part, dict) and key not in DEVICE_KEYS:
            update(step[key], part)
        else:
            step[key] = part


def stacked(steps: Sequence[Any]) -> Any:
    """Nested dicts of arrays [envs, ...], one for each step, as nested dicts [envs, steps, ...]."""
    first = steps[0]
    if isinstance(first, dict):
        return {key: stacked([step[key] for step in steps]) for key in first}
    if np.ndarray not in map(type, steps):
        return torch.stack(list(steps), 1)
    arrays = np.array([x if type(x) is np.ndarray else x.numpy() for x in steps])
    return torch.from_numpy(arrays.swapaxes(0, 1).copy())
