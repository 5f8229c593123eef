"""Write each group's trained policy as ONNX, and compare the two on unseen episodes."""

import re
from contextlib import closing
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.cli.stored_run import make_parser, open_run, output_file
from voltrl.collectors.direct import DirectCollector
from voltrl.envs import spaces
from voltrl.envs.making import make_env, sharing_if_needed
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.policies.actor import Actor
from voltrl.policies.exporting import Acting, in_float32, to_onnx
from voltrl.policies.policy import Policy
from voltrl.runs.files import write_output
from voltrl.settings import EnvSettings, NoEnvSettings

_ENVS, _STEPS = 4, 64
_TOLERANCE = 1e-3
# Rounding can turn a near tie between two options.
_LEAST_AGREEMENT = 0.99


def main(arguments: list[str]) -> None:
    parser = make_parser("export", __doc__, "policy.onnx", sampling=False)
    options = parser.parse_intermixed_args(arguments)
    output = output_file(options, "policy.onnx")
    policy, settings, seed, _, _ = open_run(options, needs_env=False)
    if isinstance(settings, NoEnvSettings):
        steps = _random_steps(policy, seed)
    else:
        steps = sharing_if_needed(settings, partial(_play, policy, seed))

    checked = []
    for group in policy.networks:
        model, rows = to_onnx(policy, group), _decisions(steps, group)
        agreement, summary = _compare(model, in_float32(policy), group, rows)
        if agreement < _LEAST_AGREEMENT:
            raise SystemExit(f"Error: the export does not act as the policy does. {summary}")
        checked.append((group, model, rows, summary))

    for group, model, rows, summary in checked:
        suffix = "-" + re.sub(r"\W", "_", group) if len(policy.networks) > 1 else ""
        path = output.with_stem(output.stem + suffix)
        write_output(path, model)
        print(f"Wrote {path}, which takes {', '.join(Acting(policy, group).examples)}.\n{summary}")
        if (trained_in := policy.describe()["dtype"]) != "float32":
            print(f"Against {trained_in}, as trained: {_compare(model, policy, group, rows)[1]}")


def _play(policy: Policy, seed: int, settings: EnvSettings) -> TensorDict:
    with closing(make_env(settings, env_seeds(seed, Purpose.TEST, 0, _ENVS))) as env:
        env.use_global_state(central=False)
        policy.env_spec.require_compatible(env.env_spec)
        return DirectCollector(env, Actor(policy, env, seed, False), _STEPS).rollout()


def _random_steps(policy: Policy, seed: int) -> TensorDict:
    """Samples of the observation's space, for a policy that has no environment to play in."""
    ((name, network),), count = policy.networks.items(), _ENVS * _STEPS
    (space := network.group.observation).seed(seed)
    rows = {"observation": spaces.stack(space, [space.sample() for _ in range(count)], (count,))}
    if network.group.masked:
        rows["action_mask"] = torch.ones(count, sum(spaces.choice_counts(network.group.action))) > 0
    if network.memory_size:
        rows["rnn_state"] = torch.zeros(count, network.memory_size)
        rows["episode_start"] = torch.ones(count, dtype=torch.bool)
    return TensorDict({name: TensorDict(rows, count).unsqueeze(1)}, count)


def _decisions(steps: TensorDict, group: str) -> TensorDict:
    rows = steps[group].copy()
    rows.update(steps.select("shared", strict=False).unsqueeze(-1).expand(rows.shape))
    rows = rows[rows["active_mask"]] if "active_mask" in rows else rows.reshape(-1)
    return rows.rename_key_("rnn_state", "memory") if "rnn_state" in rows else rows


def _compare(model: bytes, policy: Policy, group: str, rows: TensorDict) -> tuple[float, str]:
    """The share of the rows on which the two agree, and a sentence about their differences."""
    from onnxruntime import InferenceSession

    if not len(rows):
        return 1.0, "This group did not act in these episodes, so nothing was compared."
    acting, given = Acting(policy, group), rows.contiguous().numpy()
    paths = [*acting.paths, *((name,) for name in list(acting.examples)[len(acting.paths) :])]
    inputs = {
        name: spaces.pick(given, path).astype(example.numpy().dtype)
        for path, (name, example) in zip(paths, acting.examples.items(), strict=True)
    }
    found = InferenceSession(model).run(None, inputs)
    action, memory = policy.predict(
        given["observation"],
        given.get("memory"),
        given.get("episode_start"),
        action_masks=given.get("action_mask"),
        group=group,
        shared=given.get("shared"),
    )
    parts = [spaces.pick(action, path) for path, _ in spaces.leaves(acting.network.group.action)]
    pairs = [(a.astype(float), np.array(b)) for a, b in zip(found, [*parts, memory], strict=False)]
    close = [np.isclose(a, b, _TOLERANCE, _TOLERANCE).reshape(len(rows), -1) for a, b in pairs]
    agreement = float(np.hstack(close).all(1).mean())
    gaps = [abs(a - b).max() for a, b in pairs]
    largest = [f"{max(gaps[: len(parts)]):.2g} in an action"]
    largest += [f"{gap:.2g} in the memory" for gap in gaps[len(parts) :]]
    return agreement, (
        f"It agrees on {agreement:.1%} of {len(rows):,} decisions. "
        f"The largest difference is {' and '.join(largest)}."
    )
