"""Every format in which voltrl has stored data, and the steps from each to the next.

Readers pass what they load through `upgrade`, so no other module knows an earlier format. To change
what is stored, add a step to `_STEPS`. That also raises the format that is written.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

Kind = Literal[
    "checkpoint",
    "run",
    "sequences",
    "transitions",
    "replay part",
    "registry",
    "deals",
    "submission",
    "collector",
    "search",
]
Data = dict[str, Any]


class NewerFormat(ValueError):
    """The data is from a later voltrl."""


def current_format(kind: Kind) -> int:
    return len(_STEPS[kind]) + 1


def upgrade(kind: Kind, data: Data) -> Data:
    """Bring loaded data to the current format, in place, and return it."""
    header = data["voltrl"] if kind == "checkpoint" else data
    # The first formats of sequences and of replay parts had no number.
    found, current = header.get("format", 1), current_format(kind)
    if found not in range(1, current + 1):
        raise NewerFormat(f"has format {found!r:.20}, and this voltrl reads up to {current}")
    for step in _STEPS[kind][int(found) - 1 :]:
        step(data)
    header["format"] = current
    return data


# Checkpoints

_ENVS_THAT_IGNORED_MASKS = ("GymSettings", "MujocoSettings", "EnvPoolSettings", "ProcgenSettings")
_DRIVING = ("DrivingSettings", "NocturneSettings")
_ALGO_DEFAULTS_OF_FORMAT_1 = {
    "optimizer": "adam",
    "critic_lr_factor": 1.0,
    "noise_correlation": 0.0,
    "bounds_weight": 0.0,
    "min_relative_advantage_std": 0.0,
}
"""How release 0.1.0 behaved where it had no setting."""


def _checkpoint_1_to_2(checkpoint: Data) -> None:
    """Format 1 lacks the settings that came later, and its weights were trained without them."""
    policy, env = checkpoint["voltrl"]["policy"], checkpoint["voltrl"]["env"]
    policy["settings"] = {"conv_padding": False, "rescale_inputs": False} | policy["settings"]
    env["class_path"] = path = env["class_path"].replace(
        "voltrl.settings.tasks.", "voltrl.settings."
    )
    if path.startswith("voltrl.") and path.endswith(_ENVS_THAT_IGNORED_MASKS):
        env["init_args"] = {"obey_observed_mask": False} | env["init_args"]


def _checkpoint_2_to_3(checkpoint: Data) -> None:
    """Keys get the names that the code has for them, and new settings their earlier values."""
    _keep_uncorrected_returns(checkpoint["voltrl"].get("algo", {}).get("init_args", {}))
    policy = checkpoint["voltrl"]["policy"]
    policy["env_spec"] = policy.pop("layout")
    policy["settings"]["choose_from"] = "none"
    policy["rescale_inputs"] = policy["settings"].pop("rescale_inputs")
    _rename(checkpoint.get("callbacks", {}), {"Usage": "PerfMonitor", "Records": "RunSummary"})
    _keep_mask_observed(checkpoint["voltrl"]["env"]["init_args"], policy["env_spec"])
    _name_evaluation_data(checkpoint["voltrl"]["env"])
    _keep_lasting_bonus(checkpoint["state_dict"])
    for name, state in checkpoint.get("callbacks", {}).items():
        if name.startswith("BestCheckpoints"):
            # The number of dropped checkpoints is unknown. One marks the rest as selected.
            state["candidates"] = len(state["best_k_models"]) + 1
    for rank in _ranks_in(checkpoint):
        _restore_auto_interval((rank["evaluator"] or {}).get("settings", {}))
        rank["collector"] = collector = rank.pop("source")
        rank.setdefault("calls", [])
        if collector:
            builders = (key for key in collector if key.startswith("packer/"))
            names = {key: key.replace("packer/", "trajectories/", 1) for key in builders}
            _rename(collector, names | {"tally": "episode_stats"})
            for key in names.values():
                _rename_step_keys(collector[key])


def _keep_lasting_bonus(weights: Data) -> None:
    """RND's bonus did not fade. No reward can beat an infinite first one, so it still does not."""
    for name in [*weights]:
        owner = name.removesuffix("totals")
        if owner.startswith("extensions.") and {owner + "totals", owner + "head.bias"} <= {
            *weights
        }:
            zero = weights[name].new_zeros(())
            weights[f"{owner}fading.finds"] = zero
            weights[f"{owner}fading.first_best"] = zero + float("inf")


def _name_evaluation_data(env: Data) -> None:
    """A checkpoint has evaluation's settings, which now say what they were derived from."""
    settings, name = env["init_args"], env["class_path"].removeprefix("voltrl.settings.")
    if name.endswith(_DRIVING):
        settings["evaluating"] = True
    if name == "BridgeSettings":
        settings["halved_deals"], settings["eval_deals"] = settings.get("eval_deals"), None
    # A submission holds its whole world, but also named its author's default.yml.
    if name == "RiceSettings" and settings.get("regions") == "<archive>":
        settings["region_defaults"] = None


def _keep_mask_observed(env: Data, spec: Data) -> None:
    """An `action_mask` of the wrong size was only observed, and now needs that to be said."""
    unmasked = (group for group in spec["groups"].values() if not group["masked"])
    if any("action_mask" in group["observation"].get("entries", ()) for group in unmasked):
        env |= {"obey_observed_mask": False} if "obey_observed_mask" in env else {}


def _restore_auto_interval(evaluation: Data, prefix: str = "") -> None:
    """Format 2 wrote the default interval as 50,000, which meant what `auto` does now."""
    if evaluation.get(f"{prefix}every_steps") == 50_000:
        evaluation[f"{prefix}every_steps"] = "auto"


def _keep_uncorrected_returns(algo: Data, prefix: str = "") -> None:
    """Turn off `correct_returns` in a run's recorded DQN or SAC settings, which predate it."""
    dqn = ("action_gap", "double", "dueling", "huber_delta")
    sac = ("critic_form", "dynamics_weight", "actor_every", "target_entropy")
    if any(all(prefix + name in algo for name in names) for names in (dqn, sac)):
        algo.setdefault(f"{prefix}correct_returns", False)


def _ranks_in(checkpoint: Data) -> list[Data]:
    """Each rank's part of the DataModule's state, which Lightning stores under its class's name."""
    states = (x for x in checkpoint.values() if isinstance(x, dict) and "seeds_used" in x)
    return [rank for state in states for rank in state["ranks"]]


def with_stored_optimizer(algo: Any, checkpoint: Mapping[str, Any]) -> Any:
    """The algorithm's settings, changed to continue a checkpoint whose optimiser was another.

    Its state fits only the same kind of optimiser, with the same groups of weights.
    """
    then = checkpoint["voltrl"].get("algo", {}).get("init_args")
    if then is None:
        table = _first_defaults()["plain"]
        own: Data = next((table[x.__name__] for x in type(algo).__mro__ if x.__name__ in table), {})
        then = {key.removeprefix("algo."): value for key, value in own.items()}
    then = _ALGO_DEFAULTS_OF_FORMAT_1 | then
    regroups = (getattr(algo, "critic_lr_factor", 1) == 1) != (then["critic_lr_factor"] == 1)
    if algo.optimizer == then["optimizer"] and not regroups:
        return algo
    unset = {each.name for each in fields(algo) if getattr(algo, each.name) == each.default}
    # A stored config spells out every setting that its release had, even one at today's default.
    unset -= set(algo.given_fields()) - _ALGO_DEFAULTS_OF_FORMAT_1.keys()
    names = (unset | {"optimizer"}) & then.keys() - {"extensions"}
    return replace(algo, **{name: then[name] for name in names})


def fuse_stored_adam(checkpoint: Mapping[str, Any]) -> None:
    """Format 1 has an unfused Adam under 16-mixed, which refuses what the scaler now hands it."""
    for state in checkpoint.get("optimizer_states", ()):
        for group in (group for group in state["param_groups"] if "fused" in group):
            group["fused"] = True


# Run folders: the `summary`, the `config` and the `defaults`, under the summary's format

_NO_CALLBACKS = "4f53cda1"
_OBJECT_NAME = re.compile(r"((?:<|__main__:).*)#([0-9a-f]{8})(>?)")


def _run_1_to_2(run: Data) -> None:
    # Format 1 has only digests of callbacks and objects, which still tell experiments apart.
    callbacks = run["summary"].get("origins", {}).get("callbacks", _NO_CALLBACKS)
    origins = {} if callbacks == _NO_CALLBACKS else {"callbacks": f"unnamed ({callbacks})"}
    if digests := _replace_digests(run["config"]):
        origins["objects"] = f"unnamed ({', '.join(digests)})"
    if run["summary"]:
        run["summary"]["origins"] = origins
    upgrade_config(run["config"])
    _restore_auto_interval(_section(run["config"], "data", "eval"))
    if defaults := run["defaults"]:
        _upgrade_defaults(defaults)


def _upgrade_defaults(defaults: Data) -> None:
    """Add the settings that came later to the defaults that a run of format 1 began with."""
    plain = defaults["plain"]
    plain.pop("policy.rescale_inputs", None)
    _keep_uncorrected_returns(plain, "algo.")
    _restore_auto_interval(plain, "eval.")
    if "replay.updates_per_step" in plain:
        plain.setdefault("replay.hindsight", 0.0)
        plain.setdefault("policy.compare_goals", False)
    if defaults["classes"][-1] in ("BridgeSettings", *_DRIVING):
        plain.setdefault("env.hold_out", False)
    if defaults["classes"][-1] in ("EnvPoolSettings", "ProcgenSettings"):
        plain.setdefault("env.eval_levels", "training")


def _replace_digests(tree: Any) -> list[str]:
    """Take the digest out of each object's name in a config, and return them."""
    digests = []
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list):
            digests += _replace_digests(value)
        elif isinstance(value, str) and (name := _OBJECT_NAME.fullmatch(value)):
            tree[key] = f"{name[1]}#object{name[3]}"
            digests.append(name[2])
    return digests


def upgrade_config(config: Data) -> None:
    """Upgrade a `config.yaml` in place. It has no format, since users copy it out of its run."""
    policy = _section(config, "model", "policy")
    # Only a recorded config has this key. The checkpoint says how its weights read their inputs.
    if policy.pop("rescale_inputs", None) is not None:
        _keep_uncorrected_returns(_section(config, "model", "algo"))


def _section(config: Data, owner: str, name: str) -> Data:
    """An argument of the model or of the DataModule, or an empty dict if it is not spelt out."""
    found: Any = config
    for key in (owner, "init_args", name):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def with_axes(rows: Iterable[Data], axes: Iterable[str]) -> Iterator[Data]:
    """The rows of a `metrics.csv`. Release 0.1.0 wrote a callback's metrics without the axes."""
    latest = dict.fromkeys(axes, "0")
    for row in rows:
        latest = {name: row[name] or before for name, before in latest.items()}
        yield row | latest


def unrecorded_defaults(classes: list[str], task: str, env_id: Any, groups: Iterable[str]) -> Data:
    """The defaults of release 0.1.0 in the form of `defaults.json`, which its folders lack."""
    table = _first_defaults()
    plain = table["plain"]["common"]
    for name in classes:
        plain |= table["plain"].get(name, {})
    defaults = {
        "classes": classes,
        "plain": plain,
        "tuned": table["tuned"].get(task, {}) | table["tuned"].get(f"{task}/{env_id}", {}),
        "groups": {name: table["groups"][name] for name in groups if name in table["groups"]},
    }
    _upgrade_defaults(defaults)
    return defaults


def _first_defaults() -> Data:
    return json.loads(Path(__file__).with_name("defaults-0.1.0.json").read_bytes())


# Replay

_STEP_KEYS = {
    "choice": "raw_action",
    "memory": "rnn_state",
    "first": "episode_start",
    "moment": "state_index",
}


def _sequences_1_to_2(state: Data) -> None:
    _rename(state, {"cutters": "slicers"})
    _rename_step_keys([state["buffers"], state["slicers"]])


def _replay_part_1_to_2(stored: Data) -> None:
    """The part goes one level down, to make room for the format's number."""
    stored["part"] = {key: stored.pop(key) for key in list(stored)}


def _rename_step_keys(tree: Any) -> None:
    """Rename the keys of steps at any depth, since a user's buffer may nest voltrl's state."""
    if isinstance(tree, dict) and {"observation", "choice"} <= tree.keys():
        _rename(tree, _STEP_KEYS)
    elif isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            _rename_step_keys(part)


def _rename(entries: Data, names: Mapping[str, str]) -> None:
    for old in entries.keys() & names.keys():
        entries[names[old]] = entries.pop(old)


_STEPS: dict[Kind, list[Callable[[Data], None]]] = {
    "checkpoint": [_checkpoint_1_to_2, _checkpoint_2_to_3],
    "run": [_run_1_to_2],
    "sequences": [_sequences_1_to_2],
    "transitions": [],
    "replay part": [_replay_part_1_to_2],
    "registry": [],
    "deals": [],
    "submission": [],
    "collector": [],
    "search": [],
}
