"""The policy of a whole environment, and its interface for NumPy observations."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from voltrl.envs import spaces
from voltrl.envs.env_spec import EnvSpec, joint_state
from voltrl.envs.masks import allows_nothing, read_mask
from voltrl.policies.encoders import Encoder
from voltrl.policies.heads import Categoricals
from voltrl.policies.inputs import is_image
from voltrl.policies.items import require_sequence
from voltrl.policies.network import ActorCritic, Distribution, Network
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.imports import class_path

_WIDE_LAYER = 256
_NO_MASK = (
    "This policy was trained with action masks and was given none. Pass "
    "action_masks=info['action_mask'] or env.action_masks(); or all true, if nothing is forbidden."
)
_EMPTY_MASK = (
    "An action mask allows nothing. Allow at least one option of each choice, where true means "
    "allowed, and leave out the agents whose episodes have ended."
)


class Policy(nn.Module):
    """One network per group of agents. `voltrl.load` returns one of these."""

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: PolicySettings,
        dtype: torch.dtype = torch.float32,
        network: type[Network] = ActorCritic,
        network_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.env_spec = spec = env_spec.for_critic(central=settings.critic == "central")
        """The `EnvSpec` that it was built from."""
        require_sequence(spec.groups.values(), settings)
        self.settings, self.compute_dtype = settings, dtype
        self._network = {"network": class_path(network), "network_args": network_args or {}}
        if network is ActorCritic:
            self._network = {}
        self.networks = {
            name: network(group, spec, settings, dtype, **network_args or {})
            for name, group in spec.groups.items()
        }
        """The `Network` of each group, by the group's name."""
        # A list, because a group's name need not be a legal name for a submodule.
        self.groups = nn.ModuleList(self.networks.values())
        self.is_large = is_large(spec, settings)
        self.run_settings: dict[str, Any] = {}
        """For a loaded policy, its run's `env`, `eval` and `seed` as plain data."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def describe(self) -> dict[str, Any]:
        """All but the weights that is needed to build this policy again, as plain data."""
        return {
            "env_spec": self.env_spec.to_plain(),
            "settings": asdict(self.settings),
            "rescale_inputs": self.settings.rescale_inputs,
            "dtype": str(self.compute_dtype).removeprefix("torch."),
            **self._network,
        }

    def round_for_acting(self) -> "Policy":
        """Round the encoders' weights once, as autocast would at every step.

        The outputs stay the same, but the policy is no longer fit to train.
        """
        for encoder in (part for part in self.modules() if isinstance(part, Encoder)):
            for layer in encoder.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.to(self.compute_dtype)
        return self

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
        group: str | None = None,
        shared: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Choose actions for one raw observation or a batch, as Stable-Baselines3's policies do.

        Args:
            observation: as the environment gives it.
            state: the memory that the previous call returned, if the policy has one.
            episode_start: true for each observation whose memory is to be cleared first.
            deterministic: take the likeliest action instead of sampling one.
            action_masks: true for each allowed option; by default the observation's `action_mask`.
                A policy that was trained with masks needs one.
            group: whose observation this is, if the environment has several groups.
            shared: the observation common to all agents, if the environment has one.

        Returns:
            Actions that the environment accepts, and the memory for the next call.
        """
        given = (observation, state, episode_start, action_masks, group, shared)
        network, batch, distribution, rnn_state = self._act(*given)
        raw = distribution.mode() if deterministic else distribution.sample(None)
        space = network.group.action
        shaped = spaces.mapped(
            space, lambda a, x: x.reshape((*batch, *a.shape)), network.to_action(raw)
        )
        return spaces.as_raw(space, shaped), None if rnn_state is None else rnn_state.cpu().numpy()

    @torch.no_grad()
    def action_probabilities(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        action_masks: Any = None,
        group: str | None = None,
        shared: Any = None,
    ) -> np.ndarray:
        """The chance of each option, laid out as a mask is: choice after choice.

        The arguments are `predict`'s. Continuous parts of an action are left out; see `log_prob`.
        """
        given = (observation, state, episode_start, action_masks, group, shared)
        network, batch, distribution, _ = self._act(*given)
        choices = getattr(distribution, "choices", distribution)
        if not isinstance(choices, Categoricals):
            raise SetupError("These actions are continuous. Use log_prob(observation, action).")
        counts, grid = spaces.choice_counts(network.group.action), choices.log_probs.exp().cpu()
        each = [grid[:, choice, :count] for choice, count in enumerate(counts)]
        return torch.cat(each, 1).numpy().reshape(*batch, -1)

    @torch.no_grad()
    def log_prob(
        self,
        observation: Any,
        action: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        action_masks: Any = None,
        group: str | None = None,
        shared: Any = None,
    ) -> np.ndarray:
        """The log of the chance of sampling the action. The other arguments are `predict`'s.

        For continuous parts it is the density before clipping, with the bounds at -1 and 1.
        """
        given = (observation, state, episode_start, action_masks, group, shared)
        network, batch, distribution, _ = self._act(*given)

        def rows(array: Any, part: Any) -> Tensor:
            flat = np.broadcast_to(part, (*batch, *array.shape)).reshape((-1, *array.shape))
            return torch.tensor(flat.astype(float if array.dtype.kind == "f" else np.int64))

        taken = spaces.mapped(network.group.action, lambda *x: rows(*x).to(self.device), action)
        return distribution.log_prob(network.to_raw(taken)).cpu().numpy().reshape(batch)[()]

    @torch.no_grad()
    def value(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        group: str | None = None,
        shared: Any = None,
        world: Any = None,
        action_masks: Any = None,
    ) -> np.ndarray:
        """The critic's estimate of the discounted return, in the environment's reward units.

        A central critic values a whole group at once, so it takes a batch of one observation per
        agent, in their order. `world` is then the environment's state. If it has none, `world`
        maps each other group to such a batch. `action_masks` is for a network that values the best
        allowed action.
        """
        group = self._group_name(group)
        network = self.networks[group]
        batch, seen = self._read(group, observation, shared)
        if self.env_spec.state is not None:
            seen |= self._read_state(group, observation, batch, world)
        inputs = network.prepare(seen)
        rows, options = math.prod(batch), {}
        if network.value_takes_mask:
            options["mask"] = self._mask(network, observation, action_masks, rows)
        value = network.value(inputs, *self._memory(network, rows, state, episode_start), **options)
        return value.cpu().numpy().reshape(batch)[()]

    def forward(self, tensordict: Any) -> NoReturn:
        raise SetupError(
            "A Policy cannot be called. Give TorchRL policy.as_tensordict_module(), or call "
            "policy.predict(observation)."
        )

    def as_tensordict_module(self, env: Any = None, deterministic: bool | None = None) -> Any:
        """A module for TorchRL's `env.rollout` and collectors.

        It reads `observation` and any `action_mask`, and writes `action`, under each group's name
        if the steps have that. The memory before a step is `recurrent_state`, and the one after it
        is under "next", and also in `next_recurrent_state`, which carries it to the following step.
        In voltrl's environments, the module holds the memory itself.

        With a memory, wrap a `ParallelEnv`, or several environments that a loop of yours steps, as
        `TransformedEnv(env, InitTracker())`. In such a loop over voltrl's environments, use one
        module for each.

        Args:
            env: the TorchRL environment whose encoding of actions to use. By default it is the one
                whose rollout or collector calls the module. Without any, a choice is its index.
            deterministic: take the likeliest action. By default it samples only under TorchRL's
                `ExplorationType.RANDOM`, which is how collectors act.
        """
        from voltrl.policies.tensordict_module import PolicyModule

        return PolicyModule(self, env, deterministic)

    def _act(
        self, observation: Any, state: Any, starts: Any, masks: Any, group: str | None, shared: Any
    ) -> tuple[Network, tuple[int, ...], Distribution, Tensor | None]:
        group = self._group_name(group)
        network, (batch, seen) = self.networks[group], self._read(group, observation, shared)
        rows = math.prod(batch)
        mask = self._mask(network, observation, masks, rows)
        memory = self._memory(network, rows, state, starts)
        distribution, rnn_state = network.act(network.prepare(seen), mask, *memory)
        choices = getattr(distribution, "choices", distribution)
        # NaN would give the first option, whether or not it is allowed.
        if isinstance(choices, Categoricals) and choices.log_probs.isnan().any():
            raise SetupError("The policy's output is NaN. Pass observations of finite numbers.")
        return network, batch, distribution, rnn_state

    def _mask(self, network: Network, observation: Any, masks: Any, rows: int) -> Tensor | None:
        if masks is None and network.group.masked:
            masks = observation.get("action_mask") if isinstance(observation, Mapping) else None
            if masks is None:
                raise SetupError(_NO_MASK)
        if masks is None or not spaces.choice_counts(network.group.action):
            return None
        flags = read_mask(masks, rows, network.group.action)
        if allows_nothing(flags, network.group.action):
            raise SetupError(_EMPTY_MASK)
        return torch.tensor(flags, device=self.device)

    def _group_name(self, group: str | None) -> str:
        if group is None and len(self.networks) == 1:
            return next(iter(self.networks))
        if group is None or group not in self.networks:
            raise SetupError(f"group={group!r} is unknown. Pass one of {list(self.networks)}.")
        return group

    def _read(
        self, group: str, observation: Any, shared: Any
    ) -> tuple[tuple[int, ...], dict[str, Any]]:
        """The shape of the batch as it was given, and what the actor sees as flat rows."""
        space = self.env_spec.groups[group].observation
        if isinstance(space, Dict) and isinstance(observation, np.ndarray | Tensor):
            raise SetupError(f"The observation is an array. Pass a dict with {list(space)}.")
        if isinstance(observation, tuple | Mapping) and not _fits(space, observation):
            raise SetupError(
                f"The observation is a {type(observation).__name__} that does not fit {space}. "
                "Pass one agent's observation or a batch of them, without the info beside it."
            )
        observation = spaces.mapped(space, _encoded, observation)
        batch = _batch_shape(space, observation)
        seen = {"observation": self._rows(space, observation, batch)}
        if self.env_spec.shared is not None:
            if shared is None:
                raise SetupError("This policy also sees a shared observation. Pass it as shared=.")
            seen["shared"] = self._rows(self.env_spec.shared, shared, batch)
        return batch, seen

    def _read_state(
        self, group: str, observation: Any, batch: tuple[int, ...], world: Any
    ) -> dict[str, Any]:
        """The rows of `state` and `agent`, which only a central critic sees."""
        spec, agents = self.env_spec, self.env_spec.groups[group].agents
        assert spec.state is not None
        if math.prod(batch) != agents and (agents > 1 or spec.joint_state):
            raise SetupError(f"This critic is central. Pass all {agents} agents' observations.")
        if spec.joint_state:
            everyone, world = {**(world or {}), group: observation}, {}
            for name, own in spec.groups.items():
                if name not in everyone:
                    raise SetupError(f"This critic is central. Pass world={{{name!r}: ...}} too.")
                rows = spaces.to_tensors(own.observation, everyone[name], (1, own.agents))
                world[name] = joint_state(own.observation, rows, torch.ones(1, own.agents) > 0)
        else:
            # Under `env.critic_only`, the observation has the state's keys.
            if world is None and isinstance(spec.state, Dict) and _fits(spec.state, observation):
                world = observation
            if world is None:
                keys = (
                    f", or {list(spec.state)} in the observation"
                    if isinstance(spec.state, Dict)
                    else ""
                )
                raise SetupError(
                    f"This critic is central. Pass the environment's state as world={keys}."
                )
            world = spaces.mapped(spec.state, _encoded, world)
        agent = torch.arange(math.prod(batch), device=self.device) % agents
        return {"state": self._rows(spec.state, world, (len(agent),)), "agent": agent}

    def _rows(self, space: Space, raw: Any, batch: tuple[int, ...]) -> Any:
        def rows(array: Any, part: Any) -> Tensor:
            spread = np.broadcast_to(part, (*batch, *array.shape))
            return spaces.to_tensors(array, spread, (-1,)).to(self.device)

        return spaces.mapped(space, rows, raw)

    def _memory(
        self, network: Network, rows: int, state: np.ndarray | None, episode_start: Any
    ) -> tuple[Any, ...]:
        if not network.memory_size:
            return ()
        if state is None:
            state = np.zeros((rows, network.memory_size))
        starts = np.broadcast_to(np.ravel(False if episode_start is None else episode_start), rows)
        return (
            torch.tensor(state, dtype=torch.float32, device=self.device),
            [torch.tensor(starts, dtype=torch.bool, device=self.device)],
        )


def is_large(spec: EnvSpec, settings: PolicySettings) -> bool:
    """Whether the networks' time goes on arithmetic, so that threads and low precision can help."""
    spec = spec.for_critic(central=settings.critic == "central")
    seen = [group.observation for group in spec.groups.values()] + list(spec.global_spaces.values())
    arrays = [array for space in seen for _, array in spaces.leaves(space)]
    wide = max(settings.hidden, default=0) >= _WIDE_LAYER
    return wide or any(is_image(array, settings) for array in arrays)


def _fits(space: Space, observation: Any) -> bool:
    try:
        parts = [(array, spaces.pick(observation, path)) for path, array in spaces.leaves(space)]
    except SetupError:
        return False
    plain = (part for array, part in parts if not isinstance(array, spaces.Encoded))
    return not any(
        isinstance(x, Mapping)
        for part in plain
        for x in (part if isinstance(part, tuple) else [part])
    )


def _encoded(space: Space, raw: Any) -> Any:
    """Encode one value or a batch. An array that is already encoded is left as it is."""
    if not isinstance(space, spaces.Encoded):
        return raw
    if isinstance(raw, np.ndarray) and raw.shape[-len(space.shape) :] == space.shape:
        return raw
    try:
        return space.encode(raw)
    except (TypeError, ValueError):
        if not isinstance(raw, list | tuple | np.ndarray):
            raise
        return np.stack([spaces.copier(space)(each) for each in raw])


def _batch_shape(space: Space, observation: Any) -> tuple[int, ...]:
    batches = set()
    for path, leaf in spaces.leaves(space):
        shape = np.shape(spaces.pick(observation, path))
        batch = shape[: max(0, len(shape) - len(leaf.shape))]
        batches.add(batch)
        if shape != (*batch, *leaf.shape) or len(batches) > 1:
            raise SetupError(
                f"{'.'.join(('observation', *path))} has shape {shape}. "
                f"Pass one observation of shape {leaf.shape}, or a batch of them."
            )
    return batches.pop()


def has_bfloat16(device_type: str) -> bool:
    """Whether the hardware computes in bfloat16 itself. Emulating it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # ARM has a flag `bf16` too, but there torch is slower in it.
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
