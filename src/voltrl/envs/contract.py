"""`BatchedEnv`: the one form in which every environment reaches the rest of voltrl."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase

from voltrl.envs import spaces
from voltrl.envs.curriculum import AppliedCalls
from voltrl.envs.env_spec import EnvSpec, joint_state
from voltrl.envs.infos import InfoStats
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.envs.torchrl_specs import legal_actions, set_specs
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, map_tensors, to_device

_FEW_FLAGS = 256
Tree = dict[str, Any]
"""Nested dicts of tensors."""


class BatchedEnv(EnvBase):
    """A batch of environments, each with one or more groups of agents.

    A subclass is made as `cls(settings, seeds)`, with one seed per environment, and leaves its
    constructor with every environment at the start of an episode. It writes `observe`, `step_envs`
    and `reset_envs`; this class turns them into a TorchRL environment. The caller keeps the tensors
    that these return, so the subclass must not write to them afterwards.

    It works with `check_env_specs`, `rollout`, transforms and TorchRL's collectors. An action is at
    `("agents", "action")`. A reward is [envs, agents] and `done` is [envs], without the last axis
    that TorchRL's losses expect; `agent_steps` gives their layout. A `Collector` without a policy
    ignores masks, so give it `env.rand_action`. An entry `<name>/weight` among the metrics says how
    much an episode counts in the mean of `<name>`.

    Args:
        spec: the groups and their spaces.
        num_envs: the size of the batch.
        time_limit: the number of steps after which this class truncates an episode.
        device: the device of actions, observations and outcomes. `done` may stay on the CPU.
    """

    steps_per_second: float = 30
    """The speed at which a video of the environment plays."""
    default_opponent: str | None = None
    """The opponent that evaluation plays under `env.rival=auto`."""
    recorded_script: str | None = None
    """If the episodes are demonstrations for cloning, the scripted player that replays them."""
    distinct_episodes: int | None = None
    """The length of a fixed list of episodes, or None. Evaluation plays each at most once."""
    size_settings: tuple[str, ...] = ("kwargs",)
    """The settings that a memory error suggests lowering, since one environment grows with them."""
    may_be_blind = False
    """Whether `step_envs` gives `blind`, which TorchRL's specs must then list."""
    takes_arrays = False
    """Whether `step_and_restart` also takes NumPy actions, and may then give NumPy arrays."""
    can_rest = False
    """Whether `step_envs` leaves the `resting` environments as they are."""
    restarts_singly = True
    """Whether `reset_envs` can cut one episode short while the others go on."""
    action_repeat = 1
    """The most steps that one decision lasts. If it is above 1, an outcome has `repeats`."""
    reserved_per_env = 0
    """Bytes of address space that each environment reserves without writing to it."""

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: int,
        time_limit: int | None = None,
        device: torch.device = CPU,
    ) -> None:
        super().__init__(batch_size=[num_envs])
        self.env_spec, self.num_envs, self.time_limit = spec, num_envs, time_limit
        self._describe()
        self._keep_flags_on(device)
        self.steps_taken = torch.zeros(num_envs, dtype=torch.int64)
        """The steps so far in each current episode, on the CPU."""
        self.resting = np.zeros(num_envs, bool)
        """Flags the environments that evaluation has finished with. `step_envs` may skip them."""
        self.info_stats = InfoStats(num_envs)
        """Turns `info` dicts into metrics, if `step_envs` records them here."""
        self.applied_calls = AppliedCalls()
        self.changes = ExitStack()
        """Undoes, at `close`, what making the environment changed in the user's own objects."""
        self.is_borrowed = False
        """Whether the simulator is the user's own object, which `close` leaves open."""
        self.is_kept = False
        """Whether a `SingleInstance` lends this environment out, so that `close` does nothing."""
        self.episode_seeds: list[Iterator[int]] | None = None
        """If set, each environment's seeds for its coming episodes. Adapters that can seed one
        copy's reset take them, through `reset_options`.
        """
        self._resuming = False
        self._discrete_arrays = [
            (name, path, space, *_bounds(space))
            for name, group in spec.groups.items()
            for path, space in spaces.leaves(group.observation, ("observation",))
            if isinstance(space, Discrete | MultiDiscrete)
        ]

    @classmethod
    def from_settings(cls, settings: Any, seeds: Sequence[int]) -> "BatchedEnv":
        """Make the environment. An adapter may override this to choose among classes."""
        return cls(settings, seeds)  # type: ignore[arg-type]

    @abstractmethod
    def observe(self) -> Tree:
        """What the environments show now.

        At the root: `shared` and `state`, each [envs, ...], if `self.env_spec` has them.
        Under each group's name, each [envs, agents, ...]:
            observation: a tensor, or nested dicts of them. After an ending, the last one.
            action_mask: if `masked`. One flag per option, choice after choice; true is allowed.
            active_mask: if `takes_turns`. Who decides next; others' actions are ignored.
            reset_rnn: optional. Who must clear its recurrent state, although the episode goes on.
        """

    @abstractmethod
    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        """Take one step with each group's actions, [envs, agents, ...], and restart nothing.

        A Dict or Tuple action is a TensorDict.
        At the root: `done` [envs]; and `metrics`, each [envs], which are read where done.
        Under each group's name, each [envs, agents]:
            reward: float32. It may arrive off turn, and then goes to the agent's last decision.
            terminated: the agent can earn nothing more, so its value is 0.
                If it is left out, it is `done` for those that are not truncated.
            truncated: optional. The agent was stopped, so the value of its last observation still
                counts. It acts no more in this episode.
            blind: if `may_be_blind`. The last observation of a truncated agent is unknown, so
                `observe` shows the one before. That decision is then not learned from.
        """

    @abstractmethod
    def reset_envs(self, which: Tensor) -> None:
        """Begin a new episode where `which` [envs] is true."""

    @staticmethod
    def bytes_per_env(settings: Any) -> int:
        """The least memory that one environment takes, for refusing too many in advance."""
        return 0

    @staticmethod
    def makes_batches(settings: Any) -> bool:
        """Whether the settings name an outside simulator that takes `num_envs` itself."""
        return False

    def save_simulation(self) -> Tree | None:
        """The simulation's state for `load_simulation`, or None if it cannot be saved."""
        return None

    def load_simulation(self, saved: Tree) -> None:
        """Go back to what `save_simulation` gave."""
        raise NotImplementedError(f"{type(self).__name__} saves its state but does not load it.")

    def move_simulation(self, device: torch.device) -> bool:
        """Move the simulation to a device, if it can be moved, and return whether it was."""
        return False

    def render(self) -> np.ndarray:
        """The first environment as RGB bytes [height, width, 3]. Needs the `render` setting."""
        raise SetupError(f"{type(self).__name__} cannot draw itself. Give it a `render` method.")

    def rewind(self, total_envs: int) -> None:
        """Go back to the start of a fixed list of episodes. This is called before each evaluation.

        The evaluation has `total_envs` environments over all processes, with consecutive seeds. The
        one with seed `s` must play episodes `s`, `s + total_envs` and so on, modulo the list's
        length.
        """

    def split_list(self, purpose: Purpose) -> None:
        """Keep half of a fixed list of episodes. This is called once, for a run's own evaluations.

        The half for `VALIDATION` chooses checkpoints, and the half for `TEST` then scores them.
        """

    def scripted_actions(self, script: str) -> dict[str, Tensor]:
        """The actions that a scripted player, one of the settings' `scripts`, would take now."""
        raise NotImplementedError(f"{type(self).__name__} has no script called {script}.")

    def follow_training(self, steps: int) -> None:
        """Before each rollout of a single instance: the steps that each environment has trained.

        A simulator with a curriculum of its own sets its clock by this. Evaluations would
        otherwise advance that clock, and a continued run would start it again.
        """

    def simulators(self) -> list[Any]:
        """The objects on which a DataModule's `set_attr` and `call` act."""
        return [self]

    def reseed(self, seeds: Sequence[int]) -> None:
        """Begin a new episode everywhere, from one seed per environment.

        This default ignores the seeds, so `set_seed` is refused unless a subclass overrides it.
        """
        self.reset_envs(~self._nowhere)

    def reset_options(self, index: int) -> dict[str, int]:
        """The arguments for the next `reset` of one copy."""
        return {"seed": next(self.episode_seeds[index])} if self.episode_seeds else {}

    def close_envs(self) -> None:
        """Free whatever the simulation holds."""

    @property
    def tensor_device(self) -> torch.device:
        """The device of actions, observations and outcomes."""
        return self._nowhere.device

    @property
    def episode_steps(self) -> Tensor:
        """`steps_taken`, on the simulation's device."""
        return to_device(self.steps_taken, self.tensor_device)

    @episode_steps.setter
    def episode_steps(self, steps: Tensor) -> None:
        self.steps_taken = steps.cpu()

    def on_host(self, flags: Tensor) -> Tensor:
        """`flags.cpu()`, without a wait for the device if they are the latest `done` or `which`."""
        if flags.is_cpu:
            return flags
        return next((known for own, known in self._host_copies if own is flags), flags).cpu()

    def restart_all(self, seeds: Sequence[int] | None = None) -> None:
        """Begin a new episode everywhere, from the seeds if they are given.

        Unlike `reset`, this also restarts episodes that have taken no step, since a curriculum may
        have changed how an episode is set up.
        """
        everywhere = torch.ones(self.num_envs, dtype=torch.bool)
        if seeds is None:
            self.reset_envs(self._on_device(everywhere))
        else:
            self.reseed(seeds)
        self.steps_taken.zero_()
        self.info_stats.start_episodes(everywhere)

    def use_global_state(self, central: bool) -> None:
        """Show a `state` from now on if the critic is central, and otherwise show none."""
        self.env_spec = self.env_spec.for_critic(central)
        self._describe()

    def repeat_actions(self, times: int) -> None:
        """From now on hold each action for so many steps, or until its episode ends.

        Unless the environment `can_rest`, a copy whose episode ends within a repeat takes the
        remaining steps in an episode that is thrown away, and that no budget counts.
        """
        groups = self.env_spec.groups.values()
        obstacles = {
            "several agents": not self.env_spec.has_one_agent,
            "action masks, which a held action could break": any(x.masked for x in groups),
            "a batch in which one episode cannot wait for the others": (
                any(x.takes_turns for x in groups)
                or not (self.can_rest or (self.restarts_singly and self.distinct_episodes is None))
            ),
        }
        for text in (text for text, holds in obstacles.items() if holds):
            raise SetupError(
                f"env.action_repeat={times} is not possible with {text}. "
                "Repeat the action in the environment's own step."
            )
        self.action_repeat, self.steps_per_second = times, self.steps_per_second / times
        self._describe()

    def run_on(self, device: torch.device) -> None:
        """Move to the policy's device if the simulation can, which saves a copy at each step."""
        if device != self.tensor_device and self.move_simulation(device):
            self._keep_flags_on(device)

    @property
    def shows_own_state(self) -> bool:
        """Whether `observe` must give `state`. If not, it may skip that work."""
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
        # TorchRL's collectors pass an empty state for an environment that they did not save.
        if not state:
            return
        self.load_simulation(state["simulation"])
        self.episode_steps = state["episode_steps"].clone()
        self.info_stats.load_state_dict(state.get("info_sums", []))
        self._resuming = True

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self.is_kept:
            return
        self.changes.close()
        if not self.is_borrowed:
            self.close_envs()
        super().close(raise_if_closed=raise_if_closed)

    def step_and_restart(self, step: Tree | TensorDict) -> tuple[Tree, Tree]:
        """Take a step's actions, and restart the episodes that end. Collectors call this.

        It is `step_and_maybe_reset` on plain dicts, since TensorDicts cost more than a step of a
        fast simulator. It returns the step's `next` entry, and the view from which to act next.
        """
        return self._restart_after(*self._take_step(step))

    def _restart_after(self, view: Tree, outcome: Tree) -> tuple[Tree, Tree]:
        after = self._merged(view, outcome)
        if _any(done := self.on_host(outcome["done"])):
            view = self._start_episodes(done)
        return after, self._merged(view)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        # TorchRL's general version costs more than a step of a fast simulator. The view is cloned
        # for the same reason as in `_step`.
        after, view = map(self.as_tensordict, self.step_and_restart(tensordict))
        return tensordict.set("next", after), view.clone()

    def as_tensordict(self, step: Tree, *steps: int) -> TensorDict:
        """One step [envs], or a rollout [envs, steps], as a TensorDict."""
        return as_tensordict(step, self.env_spec, [self.num_envs, *steps])

    def rand_action(self, tensordict: TensorDict | None = None) -> TensorDict:
        """Add random actions to a step, among those that its masks allow."""
        step = super().rand_action(tensordict)
        for name, group in self.env_spec.groups.items():
            own = step[name].cpu()
            own.update(legal_actions(group.action, own))
            step[name, "action"] = own["action"].to(self.tensor_device)
        return step

    def _step(self, tensordict: TensorDict) -> TensorDict:
        # Under `rollout(break_when_all_done=True)`, `_step` is false where the episode has ended.
        ended = ~tensordict.get("_step", ~self._nowhere).reshape(-1)
        if "_step" in tensordict:
            tensordict = self._play_on_at_random(tensordict, ended)
        after = self._merged(*self._take_step(tensordict))
        after["done"] = after["done"] | ended
        # A clone, since TorchRL writes in place to tensors that the simulation may still use.
        return self.as_tensordict(after).clone()

    def _reset(self, tensordict: TensorDict | None = None, **_: Any) -> TensorDict:
        which = ~self._nowhere if tensordict is None else tensordict.get("_reset", ~self._nowhere)
        if self._resuming:
            which, self._resuming = self._nowhere, False
        return self.as_tensordict(self._merged(self._start_episodes(which.cpu()))).clone()

    def _set_seed(self, seed: int | None) -> None:
        if type(self).reseed is BatchedEnv.reseed:
            raise SetupError(
                f"{type(self).__name__} takes seeds only when it is made. Give it a reseed method."
            )
        if seed is not None:
            self._resuming = False
            self.restart_all(env_seeds(seed, Purpose.TRAINING, 0, self.num_envs))

    def _play_on_at_random(self, step: TensorDict, ended: Tensor) -> TensorDict:
        """Give the ended environments new episodes and legal actions, since all must step."""
        if (ended & ~step["done"]).any():
            raise SetupError("A BatchedEnv steps all its environments together. Drop `_step`.")
        fresh = self.as_tensordict(self._merged(self._start_episodes(ended.cpu())))
        step = step.select(*self.rand_action(fresh).keys(True, True), strict=False).clone()
        step[ended] = fresh[ended]
        return step

    def _describe(self) -> None:
        set_specs(self, self.env_spec, self.action_repeat > 1, self.may_be_blind)

    def _keep_flags_on(self, device: torch.device) -> None:
        """Make, on the simulation's device, the all-false flags that every step reuses."""
        self._nowhere = torch.zeros(self.num_envs, dtype=torch.bool, device=device)
        self._nobody = {
            name: self._nowhere[:, None].expand(-1, group.agents)
            for name, group in self.env_spec.groups.items()
        }
        self._host_copies: deque[tuple[Tensor, Tensor]] = deque(maxlen=3)
        """The latest flags on the device, each with its copy on the host."""

    def _on_device(self, flags: Tensor) -> Tensor:
        """Copy flags to the simulation's device, and remember the host's copy for `on_host`."""
        if self._nowhere.is_cpu:
            return flags
        self._host_copies.append((own := to_device(flags, self.tensor_device), flags))
        return own

    def _start_episodes(self, which: Tensor) -> Tree:
        """Restart the flagged environments, and return the view of all."""
        # An episode without a step is as good as a new one, and restarts can be slow.
        begun = which & (self.steps_taken > 0)
        if _any(begun):
            self.reset_envs(self._on_device(begun))
            self.steps_taken.masked_fill_(begun, 0)
            self.info_stats.start_episodes(begun)
        starting = to_device(self.steps_taken == 0, self.tensor_device)
        return self._check_discrete(self._view(starting), {})

    def _check_discrete(self, view: Tree, outcome: Tree) -> Tree:
        """Refuse a discrete observation outside its space, which a network would misread."""
        for name, path, space, low, high in self._discrete_arrays:
            values = spaces.pick(view[name], path)
            if values.is_cpu and (stray := ((x := values.numpy()) < low) | (x > high)).any():
                # Only an agent that is to act, or that was just truncated, has its values read.
                own, nobody = outcome.get(name, {}), self._nobody[name].cpu()
                read = view[name].get("active_mask", ~nobody) | own.get("truncated", nobody)
                read = read & ~own.get("terminated", nobody)
                if len(found := values[read][torch.from_numpy(stray)[read]]):
                    raise SetupError(
                        f"The {'.'.join(path)} had the value {found[0]}, outside its space "
                        f"{space}. Widen the space, or correct the value."
                    )
        return view

    def _view(self, starting: Tensor, just_stopped: dict[str, Tensor] | None = None) -> Tree:
        """What `observe` gives, with `state` and `reset_rnn` filled in."""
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
        """Step, and return the view and the outcome."""
        actions = {name: step[name]["action"] for name in self.env_spec.groups}
        first = self._completed(step, self.step_envs(actions))
        return self._repeated(step, actions, *first) if self.action_repeat > 1 else first

    def _repeated(self, step: Any, actions: Tree, view: Tree, outcome: Tree) -> tuple[Tree, Tree]:
        """Hold the actions after their first step, and add up the rewards.

        An episode that ends meanwhile keeps its last view and outcome. If its environment cannot
        rest, that plays on in an episode which is thrown away.
        """
        (name,), resting = self.env_spec.groups, self.resting
        ended = latest = self.on_host(outcome["done"])
        repeats, endings = torch.ones_like(self.steps_taken), [(ended, ended)]
        for _ in range(1, self.action_repeat):
            if is_uneven := _any(ended):
                if ended.all():
                    break
                if self.can_rest:
                    self.resting = resting | ended.numpy()
                else:
                    self._start_episodes(latest)
            found = self._completed(step, self.step_envs(actions))
            found[1][name]["reward"] = found[1][name]["reward"] + outcome[name]["reward"]
            latest = self.on_host(found[1]["done"])
            endings.append((latest, latest & ~ended))
            if is_uneven:
                found = map_tensors(partial(_rows_from, ended), found, (view, outcome))
            (view, outcome), repeats, ended = found, repeats + ~ended, ended | latest
        self.resting, outcome["repeats"] = resting, repeats
        if _any(ended):
            self.info_stats.keep_only(endings)
        return view, outcome

    def _completed(self, step: Any, outcome: Tree) -> tuple[Tree, Tree]:
        """The view after a step, and its outcome with the defaults and the time limit applied."""
        groups = self.env_spec.groups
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
                outcome["terminated"] = outcome["terminated"] & ~_cut_short(outcome[name]).any(-1)
        just_stopped = {
            name: _cut_short(outcome[name]) & step[name]["active_mask"]
            for name, group in groups.items()
            if group.takes_turns and self.env_spec.joint_state
        }
        return self._check_discrete(self._view(self._nowhere, just_stopped), outcome), outcome

    def _read_done(self, outcome: Tree) -> Tensor:
        """Copy `done` to the host, which is the only wait for the device in a step."""
        done = self.info_stats.download_with(outcome["done"])
        outcome["done"] = to_device(outcome["done"], self.tensor_device)
        self._host_copies.append((outcome["done"], done))
        return done

    def _merged(self, view: Tree, outcome: Tree | None = None) -> Tree:
        """A view and an outcome in one tree. Without an outcome, nothing is done."""
        outcome = outcome or {"done": self._nowhere, "terminated": self._nowhere}
        groups = {name: {**view[name], **outcome.get(name, {})} for name in self.env_spec.groups}
        return {**view, **outcome, **groups}


def as_tensordict(step: Tree, spec: EnvSpec, shape: Sequence[int]) -> TensorDict:
    """Nested dicts of this batch shape as a TensorDict. Each group gets an axis of agents."""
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
    # For a few flags, this takes a fifth of the time of `Tensor.any`.
    return any(flags.tolist()) if flags.numel() <= _FEW_FLAGS else bool(flags.any())


def _rows_from(flags: Tensor, others: Tensor, flagged: Tensor) -> Tensor:
    return flagged.where(to_device(flags, others.device).view(-1, *[1] * (others.ndim - 1)), others)


def _cut_short(outcome: Tree) -> Tensor:
    """Flags the agents that were truncated without being terminated."""
    return outcome["truncated"] & ~outcome["terminated"]
