"""The one form in which every environment reaches the rest of voltrl."""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from voltrl.envs import spaces
from voltrl.envs.curriculum import AppliedCalls
from voltrl.envs.env_spec import EnvSpec, joint_state
from voltrl.envs.infos import InfoStats
from voltrl.envs.seeds import Purpose
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, to_device

_FEW_FLAGS = 256
Tree = dict[str, Any]
"""Nested dicts of tensors."""


class BatchedEnv(EnvBase):
    """A batch of environments, each with one or more groups of agents.

    A subclass is made as `cls(settings, seeds)`, with one seed per environment, and leaves its
    constructor with every environment at the start of an episode. It writes `observe`, `step_envs`
    and `reset_envs`; this class turns them into a TorchRL environment. Tensors that it returns are
    kept, so it must not write to them afterwards.

    Args:
        spec: the groups and their spaces.
        num_envs: the size of the batch.
        time_limit: steps after which this class truncates an episode.
        device: where the tensors are that it takes and gives. Only `done` may be on the CPU anyway.
    """

    steps_per_second: float = 30
    """How fast a recording plays."""
    default_opponent: str | None = None
    """Whom evaluation plays under `env.rival=auto`."""
    recorded_script: str | None = None
    """If the episodes are recordings, which are only for cloning, the script that repeats them."""
    distinct_episodes: int | None = None
    """If it plays a fixed list of episodes, how many. Evaluation plays each at most once."""
    size_settings: tuple[str, ...] = ("kwargs",)
    """The settings that one environment, or what it shows, grows with."""
    reserved_per_env = 0
    """Bytes of address space that each environment takes and does not write to."""

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: int,
        time_limit: int | None = None,
        device: torch.device = CPU,
    ) -> None:
        super().__init__(batch_size=[num_envs])
        self.env_spec, self.num_envs, self.time_limit = spec, num_envs, time_limit
        _set_torchrl_specs(self, spec)
        self._keep_flags_on(device)
        self.steps_taken = torch.zeros(num_envs, dtype=torch.int64)
        """In each one's episode. This is on the CPU, and `episode_steps` is on its own device."""
        self.resting = np.zeros(num_envs, bool)
        """Environments whose steps nobody reads until all are reset. `step_envs` may skip them."""
        self.info_stats = InfoStats(num_envs)
        """`step_envs` may record each `info` here."""
        self.applied_calls = AppliedCalls()
        self._resuming = False
        self._discrete_arrays = [
            (name, path, space, *_bounds(space))
            for name, group in spec.groups.items()
            for path, space in spaces.leaves(group.observation, ("observation",))
            if isinstance(space, Discrete | MultiDiscrete)
        ]

    @classmethod
    def from_settings(cls, settings: Any, seeds: Sequence[int]) -> "BatchedEnv":
        """An adapter may choose another class here, by what the settings turn out to make."""
        return cls(settings, seeds)  # type: ignore[arg-type]

    @abstractmethod
    def observe(self) -> Tree:
        """What the environments show now.

        At the root: `shared` and `state`, each [envs, ...], if `self.env_spec` has them.
        Under each group's name, each [envs, agents, ...]:
            observation: a tensor, or nested dicts of them. After an ending, the last one.
            action_mask: if `masked`. One flag per option, choice after choice; true is allowed.
            active_mask: if `takes_turns`. Who decides next; others' actions are ignored.
            reset_rnn: optional. Who must forget now, although the episode goes on.
        """

    @abstractmethod
    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        """Take one step with each group's actions, [envs, agents, ...], and restart nothing.

        A Dict or Tuple action is a TensorDict.
        At the root: `done` [envs]; and `metrics`, each [envs], which are read where done.
        Under each group's name, each [envs, agents]:
            reward: float32. It may arrive off turn, and then goes to the agent's last decision.
            terminated: nothing more is to be had after this, so the agent's value is 0.
                If it is left out, it is `done` for those that are not truncated.
            truncated: optional. The agent was stopped, so the value of its last observation still
                counts. It acts no more in this episode.
            blind: optional. If the agent is truncated now, its last observation is not known, and
                it is shown the one before. That decision is then not learned from.
        """

    @abstractmethod
    def reset_envs(self, which: Tensor) -> None:
        """Begin a new episode where `which` [envs] is true."""

    @staticmethod
    def bytes_per_env(settings: Any) -> int:
        """The least memory that each takes, so that too many are refused before any is made."""
        return 0

    @staticmethod
    def makes_batches(settings: Any) -> bool:
        """Whether these settings name an outside simulator that is told how many to hold."""
        return False

    def save_simulation(self) -> Tree | None:
        """All that `load_simulation` needs to go on from here, or None if that cannot be had."""
        return None

    def load_simulation(self, saved: Tree) -> None:
        raise NotImplementedError(f"{type(self).__name__} saves its state but does not load it.")

    def move_simulation(self, device: torch.device) -> bool:
        """Take and give tensors on that device from now on, if it can. Returns whether it does."""
        return False

    def render(self) -> np.ndarray:
        """The first environment as RGB bytes [height, width, 3]. Needs the `render` setting."""
        raise SetupError(f"{type(self).__name__} cannot draw itself. Give it a `render` method.")

    def rewind(self, total_envs: int) -> None:
        """Called before each evaluation, for an environment that has a fixed list of episodes.

        The evaluation has that many environments in all processes, with seeds in a row. The one
        with seed `s` is to play episodes `s`, `s + total_envs` and so on, modulo their number.
        """

    def split_list(self, purpose: Purpose) -> None:
        """Called once for an evaluation within a run, if the fixed list is to be halved.

        The half for `VALIDATION` chooses checkpoints, and the half for `TEST` then scores them.
        """

    def scripted_actions(self, script: str) -> dict[str, Tensor]:
        """What one of the settings' `scripts` would do now, as `step_envs` takes it."""
        raise NotImplementedError(f"{type(self).__name__} has no script called {script}.")

    def simulators(self) -> list[Any]:
        """The objects that a DataModule's `set_attr` and `call` are for."""
        return [self]

    def reseed(self, seeds: Sequence[int]) -> None:
        """Begin new episodes everywhere, from these seeds if it can take any."""
        self.reset_envs(~self._nowhere)

    def close_envs(self) -> None:
        """Free whatever the simulation holds."""

    @property
    def tensor_device(self) -> torch.device:
        return self._nowhere.device

    @property
    def episode_steps(self) -> Tensor:
        return to_device(self.steps_taken, self.tensor_device)

    @episode_steps.setter
    def episode_steps(self, steps: Tensor) -> None:
        self.steps_taken = steps.cpu()

    def on_host(self, flags: Tensor) -> Tensor:
        """`flags.cpu()`, without any waiting if they are the latest `done` or `which`."""
        if flags.is_cpu:
            return flags
        return next((known for own, known in self._known if own is flags), flags).cpu()

    def restart_all(self, seeds: Sequence[int] | None = None) -> None:
        """Also the episodes that have not begun, which may have been set up by older rules."""
        everywhere = torch.ones(self.num_envs, dtype=torch.bool)
        if seeds is None:
            self.reset_envs(self._on_device(everywhere))
        else:
            self.reseed(seeds)
        self.steps_taken.zero_()
        self.info_stats.start_episodes(everywhere)

    def use_global_state(self, central: bool) -> None:
        """Show a state from now on only if the critic is central, and then show one in any case."""
        self.env_spec = self.env_spec.for_critic(central)
        _set_torchrl_specs(self, self.env_spec)

    def run_on(self, device: torch.device) -> None:
        """Spare a policy on that device the copying at each step, where the simulation allows."""
        if device != self.tensor_device and self.move_simulation(device):
            self._keep_flags_on(device)

    @property
    def shows_own_state(self) -> bool:
        """If not, `observe` may spare itself the work of `state`."""
        return self.env_spec.state is not None and not self.env_spec.joint_state

    def state_dict(self) -> Tree | None:
        """The state as plain tensors, or None if this environment cannot save it."""
        simulation = self.save_simulation()
        if simulation is None:
            return None
        steps, sums = self.steps_taken.clone(), self.info_stats.state_dict()
        return {"simulation": simulation, "episode_steps": steps, "info_sums": sums}

    def load_state_dict(self, state: Tree) -> None:
        """Go back to a saved state. The next `reset` shows that state instead of leaving it."""
        self.load_simulation(state["simulation"])
        self.episode_steps = state["episode_steps"].clone()
        self.info_stats.load_state_dict(state.get("info_sums", []))
        self._resuming = True

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.close_envs()
        super().close(raise_if_closed=raise_if_closed)

    @property
    def takes_dicts(self) -> bool:
        """Whether `step_and_restart` does all that a step through TorchRL's methods would."""
        names = ("step_and_maybe_reset", "_take_step")
        return all(getattr(type(self), name) is getattr(BatchedEnv, name) for name in names)

    def step_and_restart(self, step: Tree | TensorDict) -> tuple[Tree, Tree]:
        """What the step's actions lead to, and what is shown once ended episodes have restarted."""
        view, outcome = self._take_step(step)
        after = self._merged(view, outcome)
        if _any(done := self.on_host(outcome["done"])):
            view = self._start_episodes(done)
        return after, self._merged(view)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        # TorchRL's general version costs more than a step of a fast simulator.
        after, view = map(self.as_tensordict, self.step_and_restart(tensordict))
        return tensordict.set("next", after), view

    def as_tensordict(self, step: Tree, *steps: int) -> TensorDict:
        """Of one step [envs], or of a rollout [envs, steps]."""
        return as_tensordict(step, self.env_spec, [self.num_envs, *steps])

    def _step(self, tensordict: TensorDict) -> TensorDict:
        return self.as_tensordict(self._merged(*self._take_step(tensordict)))

    def _reset(self, tensordict: TensorDict | None = None, **_: Any) -> TensorDict:
        which = ~self._nowhere if tensordict is None else tensordict.get("_reset", ~self._nowhere)
        if self._resuming:
            which, self._resuming = self._nowhere, False
        return self.as_tensordict(self._merged(self._start_episodes(which.cpu())))

    def _set_seed(self, seed: int | None) -> None:
        raise RuntimeError("A BatchedEnv takes its seeds when it is made.")

    def _keep_flags_on(self, device: torch.device) -> None:
        self._nowhere = torch.zeros(self.num_envs, dtype=torch.bool, device=device)
        self._nobody = {
            name: self._nowhere[:, None].expand(-1, group.agents)
            for name, group in self.env_spec.groups.items()
        }
        self._known: deque[tuple[Tensor, Tensor]] = deque(maxlen=3)
        """The latest flags on the device, each with its copy on the host."""

    def _on_device(self, flags: Tensor) -> Tensor:
        if self._nowhere.is_cpu:
            return flags
        self._known.append((own := to_device(flags, self.tensor_device), flags))
        return own

    def _start_episodes(self, which: Tensor) -> Tree:
        # An episode that has not begun is as good as a new one, and restarts can be slow.
        begun = which & (self.steps_taken > 0)
        if _any(begun):
            self.reset_envs(self._on_device(begun))
            self.steps_taken.masked_fill_(begun, 0)
            self.info_stats.start_episodes(begun)
        starting = to_device(self.steps_taken == 0, self.tensor_device)
        return self._require_options(self._view(starting), {})

    def _require_options(self, view: Tree, outcome: Tree) -> Tree:
        """A stray discrete value would be taken for another one, or crash the network."""
        for name, path, space, low, high in self._discrete_arrays:
            values = spaces.pick(view[name], path)
            if values.is_cpu and (stray := ((x := values.numpy()) < low) | (x > high)).any():
                own = outcome.get(name, {})
                read = view[name].get("active_mask", torch.tensor(True)) | own.get(
                    "truncated", False
                )
                read = (read & ~own.get("terminated", torch.tensor(False))).expand(values.shape[:2])
                if len(found := values[read][torch.from_numpy(stray)[read]]):
                    raise SetupError(
                        f"The {'.'.join(path)} had the value {found[0]}, outside its space "
                        f"{space}. Widen the space, or correct the value."
                    )
        return view

    def _view(self, starting: Tensor, just_stopped: dict[str, Tensor] | None = None) -> Tree:
        view = self.observe()
        if self.env_spec.joint_state:
            view["state"] = self._joint_state(view, just_stopped or {})
        elif self.env_spec.state is None:
            view.pop("state", None)
        for name, group in self.env_spec.groups.items():
            if starting is self._nowhere:
                clear = self._nobody[name]
            else:
                clear = starting[:, None].expand(-1, group.agents)
            asked = view[name].get("reset_rnn")
            view[name]["reset_rnn"] = clear if asked is None else clear | asked
        return view

    def _joint_state(self, view: Tree, just_stopped: dict[str, Tensor]) -> Tree:
        state = {}
        for name, group in self.env_spec.groups.items():
            present = ~self._nowhere[:, None].expand(-1, group.agents)
            if group.takes_turns:
                # A truncated agent is valued here as if it were about to go on.
                present = view[name]["active_mask"] | just_stopped.get(name, False)
            state[name] = joint_state(group.observation, view[name]["observation"], present)
        return state

    def _take_step(self, step: Any) -> tuple[Tree, Tree]:
        groups = self.env_spec.groups
        outcome = self.step_envs({name: step[name]["action"] for name in groups})
        done = outcome["done"] if self._nowhere.is_cpu else self._read_done(outcome)
        for own in (outcome[name] for name in groups):
            if "truncated" not in own:
                own["truncated"] = torch.zeros_like(own["reward"], dtype=torch.bool)
            if "terminated" not in own:
                own["terminated"] = outcome["done"][:, None] & ~own["truncated"]
        self.steps_taken.add_(1)
        if self.time_limit is not None and _any(late := self.steps_taken >= self.time_limit):
            cut, done = to_device(late & ~done, self.tensor_device)[:, None], done | late
            outcome["done"] = self._on_device(done)
            for name in groups:
                outcome[name]["truncated"] = outcome[name]["truncated"] | cut
        outcome["terminated"] = outcome["done"]
        if _any(done):
            self.info_stats.end_episodes(done)
            for name in groups:
                outcome["terminated"] = outcome["terminated"] & ~_stopped(outcome[name]).any(-1)
        just_stopped = {
            name: _stopped(outcome[name]) & step[name]["active_mask"]
            for name, group in groups.items()
            if group.takes_turns and self.env_spec.joint_state
        }
        return self._require_options(self._view(self._nowhere, just_stopped), outcome), outcome

    def _read_done(self, outcome: Tree) -> Tensor:
        """The one time in a step that the host waits for a simulator on a device."""
        done = self.info_stats.download_with(outcome["done"])
        outcome["done"] = to_device(outcome["done"], self.tensor_device)
        self._known.append((outcome["done"], done))
        return done

    def _merged(self, view: Tree, outcome: Tree | None = None) -> Tree:
        outcome = outcome or {"done": self._nowhere, "terminated": self._nowhere}
        groups = {name: {**view[name], **outcome.get(name, {})} for name in self.env_spec.groups}
        return {**view, **outcome, **groups}


def as_tensordict(step: Tree, spec: EnvSpec, shape: Sequence[int]) -> TensorDict:
    entries = dict(step)
    for name, group in spec.groups.items():
        entries[name] = TensorDict(step[name], [*shape, group.agents])
    if "next" in step:
        entries["next"] = as_tensordict(step["next"], spec, shape)
    return TensorDict(entries, [*shape])


def _bounds(space: Discrete | MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    low = spaces.lowest(space).astype(np.int64)
    return low, low + np.reshape(spaces.choice_counts(space), low.shape) - 1


def _any(flags: Tensor) -> bool:
    # For a few flags, a fifth of the time that `Tensor.any` takes.
    return any(flags.tolist()) if flags.numel() <= _FEW_FLAGS else bool(flags.any())


def _stopped(outcome: Tree) -> Tensor:
    return outcome["truncated"] & ~outcome["terminated"]


def _set_torchrl_specs(env: Any, spec: EnvSpec) -> None:
    """Set the specs of an environment: of what it shows, what it takes and what a step gives."""
    batch = list(env.batch_size)
    shown, taken, given = (Composite(shape=batch) for _ in range(3))
    shown.update(
        {key: _observation_spec(space, *batch) for key, space in spec.global_spaces.items()}
    )
    given.update({("metrics", metric): Unbounded(batch) for metric in spec.metrics})
    for name, group in spec.groups.items():
        slots = (*batch, group.agents)
        own = {
            "observation": _observation_spec(group.observation, *slots),
            "reset_rnn": _flags_spec(*slots),
        }
        if group.masked:
            own["action_mask"] = _flags_spec(*slots, sum(spaces.choice_counts(group.action)))
        if group.takes_turns:
            own["active_mask"] = _flags_spec(*slots)
        endings = {"terminated": _flags_spec(*slots), "truncated": _flags_spec(*slots)}
        shown[name] = Composite(own, shape=slots)
        taken[name] = Composite(action=_action_spec(group.action, *slots), shape=slots)
        given[name] = Composite(reward=Unbounded(slots), **endings, shape=slots)
    env.full_observation_spec, env.full_action_spec, env.full_reward_spec = shown, taken, given
    env.full_done_spec = Composite(
        done=_flags_spec(*batch), terminated=_flags_spec(*batch), shape=batch
    )


def _flags_spec(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


def _observation_spec(space: Space, *batch: int) -> TensorSpec:
    entries = spaces.children(space)
    if entries is not None:
        return Composite({k: _observation_spec(v, *batch) for k, v in entries.items()}, shape=batch)
    dtype = getattr(torch, spaces.storage_dtype(space).name)
    return Unbounded(space.shape, dtype=dtype).expand(*batch, *(space.shape or ()))


def _action_spec(space: Space, *batch: int) -> TensorSpec:
    if (entries := spaces.children(space)) is not None:
        return Composite({k: _action_spec(v, *batch) for k, v in entries.items()}, shape=batch)
    shape = (*batch, *(space.shape or ()))
    if isinstance(space, Box):
        dtype = space.dtype if space.dtype.kind == "f" else np.int64
        most = space.high if space.dtype != np.uint64 else space.high.clip(max=2**63 - 1)
        low, high = (torch.tensor(np.asarray(bound).astype(dtype)) for bound in (space.low, most))
    else:
        low = torch.tensor(spaces.lowest(space).astype(np.int64))
        high = low + torch.tensor(spaces.choice_counts(space)).reshape(low.shape) - 1
    return Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
