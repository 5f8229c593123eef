"""A group's greedy policy as an ONNX model."""

import contextlib
import logging
import os
import warnings
from importlib.util import find_spec
from io import StringIO
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from voltrl.envs import spaces
from voltrl.policies.heads import CompositeHead
from voltrl.policies.normalizers import ScaleFreeNormalizer
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy
from voltrl.utils.errors import SetupError, missing_extra

_MOST_DEVIATIONS_IN_FLOAT32 = 1e3

# Before anything imports ONNX Runtime, which otherwise reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def to_onnx(policy: Policy, group: str) -> bytes:
    """A float32 model for batches of any size. `Acting` lists its inputs and outputs."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting", "onnx")
    acting = Acting(in_float32(policy), group).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    rows = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(StringIO()):
        program = torch.onnx.export(
            acting,
            (list(acting.examples.values()),),
            input_names=list(acting.examples),
            output_names=acting.outputs,
            dynamic_shapes=([{0: rows}] * len(acting.examples),),
        )
    assert program is not None
    model = program.model_proto
    if any(each.type.tensor_type.shape.dim[0].dim_value for each in model.graph.input):
        raise SetupError(
            f"policy.encoder={policy.settings.encoder} fixes the size of the batch. "
            "Count its rows by x.shape[0], and not by len(x)."
        )
    return model.SerializeToString()


def in_float32(policy: Policy) -> Policy:
    copy = blank_cpu_policy(policy.describe() | {"dtype": "float32"})
    copy.load_state_dict(policy.state_dict())
    return copy.eval()


class Acting(nn.Module):
    """From raw observations to actions that the environment accepts.

    Its inputs are each array of `observation` and `shared`, by its dotted path; `action_mask` if
    there is one; and with memory, `memory` and `episode_start`. Its outputs are each array of
    `action`, and any `next_memory`. It fails on a mask that allows nothing.
    """

    def __init__(self, policy: Policy, group: str) -> None:
        super().__init__()
        self.network, own = policy.networks[group], policy.env_spec.groups[group]
        arrays = policy.env_spec.actor_arrays(own)
        self.paths = [path for path, _ in arrays]
        self.examples: dict[str, Tensor] = {
            name: _example(space, stage)
            for name, (_, space), stage in zip(
                _names(self.paths), arrays, self.network.inputs, strict=False
            )
        }
        self.outputs = _names([path for path, _ in spaces.leaves(own.action, ("action",))])
        if own.masked:
            options = sum(spaces.choice_counts(own.action))
            self.examples["action_mask"] = torch.ones(3, options, dtype=torch.bool)
        if self.network.memory_size:
            self.examples["memory"] = torch.zeros(3, self.network.memory_size)
            self.examples["episode_start"] = torch.ones(3, dtype=torch.bool)
            self.outputs.append("next_memory")

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        seen: dict[str, Any] = {}
        for (*parents, key), rows in zip(self.paths, inputs, strict=False):
            node = seen
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = rows
        rest = dict(list(zip(self.examples, inputs, strict=True))[len(self.paths) :])
        memory = (rest["memory"], [rest["episode_start"]]) if "memory" in rest else ()
        prepared = self.network.prepare(seen)
        mask = self._checked(rest["action_mask"]) if "action_mask" in rest else None
        distribution, rnn_state = self.network.act(prepared, mask, *memory)
        head, raw = getattr(self.network, "action_head", None), distribution.mode()
        parts = (
            head.parts(raw).values()
            if isinstance(head, CompositeHead)
            else [self.network.to_action(raw)]
        )
        return (*parts,) if rnn_state is None else (*parts, rnn_state)

    def _checked(self, mask: Tensor) -> Tensor:
        """ONNX has no assertion, so a mask that allows nothing is made an index out of range."""
        choices = mask.split(spaces.choice_counts(self.network.group.action), 1)
        empty = torch.stack([flags.long().sum(1) == 0 for flags in choices], 1).long().sum(1)
        return mask & (torch.ones(1).index_select(0, empty) > 0)[:, None]


def _names(paths: list[spaces.Path]) -> list[str]:
    """The paths as dotted names. Duplicates, which keys with dots can cause, are numbered."""
    names = [".".join(path) for path in paths]
    return [f"{name}.{n}" if name in names[:n] else name for n, name in enumerate(names)]


def _example(space: Any, stage: nn.Module) -> Tensor:
    """An example input. It is float64 only if float32 could not tell its values apart."""
    rows = np.broadcast_to(0 if isinstance(space, Box) else spaces.lowest(space), (3, *space.shape))
    example, normalizer = spaces.to_tensors(space, rows, (3,)), getattr(stage, "normalizer", None)
    if example.dtype != torch.float64:
        return example
    if not isinstance(normalizer, ScaleFreeNormalizer):
        return example.float()
    offsets = (normalizer.mean * normalizer.scale).abs() * (normalizer.variance > 0)
    return example if offsets.max() > _MOST_DEVIATIONS_IN_FLOAT32 else example.float()
