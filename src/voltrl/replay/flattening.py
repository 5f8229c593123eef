"""Turns the batches of voltrl's collectors into TorchRL's steps of a single agent."""

import torch
from tensordict import TensorDict, TensorDictBase

from voltrl.collectors.direct import TRAJECTORY_IDS
from voltrl.envs.env_spec import AGENTS, GLOBAL_KEYS
from voltrl.replay.windows import RESERVED
from voltrl.settings import SetupError
from voltrl.utils.devices import device_of, move

_KEPT = ("observation", "action_mask", "action", "raw_action", "log_prob")


def agent_steps(batch: TensorDictBase, group: str = AGENTS) -> TensorDictBase:
    """One group's steps as a flat batch for TorchRL's losses and buffers, with a row for each.

    Each agent's steps are consecutive, and have trajectory ids of their own. A step whose last
    observation is not known is left out.

    Rows have the acting policy's `log_prob` of `raw_action`. Agents that take turns or leave early
    are refused. As the `postproc` of a DataModule's `collector`, which voltrl's own training skips,
    this lets that collector feed a `CollectorDataModule`.

    Args:
        batch: from one of voltrl's collectors, or a rollout of one of its environments.
        group: the name of the group of agents.
    """
    if group not in (groups := groups_in(batch)):
        raise SetupError(
            f"This batch has no group {group!r}. Pass one of {groups} as group=."
            if groups
            else "agent_steps takes a batch from one of voltrl's collectors or environments."
        )
    if "active_mask" in batch[group]:
        raise SetupError(
            f"The agents of {group!r} take turns or leave early, so a step need not hold a "
            "decision or its reward. For their transitions, use a TransitionDataModule's buffer."
        )
    batch = move(batch, device_of(batch[group, "observation"]))
    outcome, agents = batch["next", group], batch[group].shape[-1]
    done = batch["next", "done"][..., None]
    terminated = outcome["terminated"] | done & ~outcome["truncated"]
    truncated = outcome["truncated"] & ~terminated
    ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}

    steps, after = _own_entries(batch, group), _own_entries(batch["next"], group)
    after.update({key: x[..., None] for key, x in {"reward": outcome["reward"], **ends}.items()})
    steps["next"] = after
    steps["agent"] = torch.arange(agents, device=done.device).expand(steps.shape)
    if TRAJECTORY_IDS in batch:
        steps[TRAJECTORY_IDS] = batch[TRAJECTORY_IDS][..., None] * agents + steps["agent"]
    is_known = ~(truncated & outcome.get("blind", False))
    return steps.permute(-1, *range(batch.ndim))[is_known.movedim(-1, 0)]


def groups_in(batch: object) -> list[str]:
    """The groups of agents in a batch of voltrl's. Anything else has none."""
    if not isinstance(batch, TensorDictBase):
        return []
    return [name for name in batch.keys() if ("next", name, "reset_rnn") in batch]  # noqa: SIM118


def _own_entries(step: TensorDictBase, group: str) -> TensorDict:
    """[..., agents]: what each agent saw and chose, with a Dict's entries at the root."""
    shape = step[group].shape
    entries = step[group].select(*_KEPT, strict=False).to_dict()
    entries |= step.select(*GLOBAL_KEYS, strict=False).unsqueeze(-1).expand(shape).to_dict()
    seen = entries["observation"]
    # The entries of a Tuple are named "0", "1" and so on.
    if isinstance(seen, dict) and "0" not in seen and RESERVED.isdisjoint(seen):
        entries.update(entries.pop("observation"))
    return TensorDict(entries, shape)
