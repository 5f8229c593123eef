"""Write each group's trained policy as ONNX, and compare the two on unseen episodes."""

import re
from contextlib import closing
from typing import Any

import numpy as np
from tensordict import TensorDict

from voltrl.cli.stored_run import make_parser, open_run, output_file
from voltrl.collectors.runner import PolicyRunner, make_collector
from voltrl.envs.contract import make_env
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.policies.exporting import Acting, in_float32, to_onnx
from voltrl.policies.policy import Policy
from voltrl.runs.files import write_output

_ENVS, _STEPS = 4, 64
_TOLERANCE = 1e-3
# Rounding can turn a near tie between two options.
_LEAST_AGREEMENT = 0.99


def main(arguments: list[str]) -> None:
    parser = make_parser("export", __doc__, "policy.onnx", sampling=False)
    options = parser.parse_intermixed_args(arguments)
    output = output_file(options, "policy.onnx")
    policy, settings, seed, _, _ = open_run(options)
    env = make_env(settings, env_seeds(seed, Purpose.TEST, 0, _ENVS))
    env.use_global_state(central=False)
    policy.env_spec.require_compatible(env.env_spec)
    with closing(env):
        steps = make_collector(env, PolicyRunner(policy, env, seed, False), _STEPS).rollout()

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
    session, arrays = InferenceSession(model), rows.flatten_keys(".").contiguous().numpy()
    found = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
    given = rows.numpy()
    wanted: Any = policy.predict(
        given["observation"],
        given.get("memory"),
        given.get("episode_start"),
        action_masks=given.get("action_mask"),
        group=group,
        shared=given.get("shared"),
    )
    pairs = [(a.astype(float), b) for a, b in zip(found, wanted, strict=False)]
    close = [np.isclose(a, b, _TOLERANCE, _TOLERANCE).reshape(len(rows), -1) for a, b in pairs]
    agreement = float(np.hstack(close).all(1).mean())
    largest = (
        f"{abs(a - b).max():.2g} in {name}"
        for (a, b), name in zip(pairs, ("an action", "the memory"), strict=False)
    )
    return agreement, (
        f"It agrees on {agreement:.1%} of {len(rows):,} decisions. "
        f"The largest difference is {' and '.join(largest)}."
    )
