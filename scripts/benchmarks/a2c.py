"""The bridge simulator's speed, and A2C on bridge."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import HERE, Result, Run, at_least, at_most, output, runs, spread

OPENSPIELS_CALLS_PER_SECOND = 349_000
"""On solved deals, on the kind of machine that the targets were set for."""
_BOARDS = 5000
_ROTATING = ("env.dealer=random", "env.vulnerable=random")


def bridge_simulator(options: argparse.Namespace) -> Iterator[Result]:
    rates = [float(output(HERE / "bridge_speed.py")) for _ in range(options.repeats)]
    yield at_least("Bridge: calls per CPU-second", rates, ",.0f", 2 * OPENSPIELS_CALLS_PER_SECOND)


def bridge(options: argparse.Namespace) -> Iterator[Result]:
    found = _played(options, "algo=a2c_per", "max_seconds=900")
    against_rival = [each["imps_vs_rival"] for each in found]
    errors = [each["imps_vs_rival"] / each["imps_vs_rival_sem"] for each in found]
    yield at_least("Bridge: IMPs against all-pass", [e["imps_vs_pass"] for e in found], "+.2f", 4)
    yield Result("Bridge: IMPs against the rules", spread(against_rival, "+.2f"))
    yield at_least("Bridge: that, in standard errors", errors, "+.1f", 2)
    yield Result("Bridge: seconds", spread([each["seconds"] for each in found], ".0f"))
    yield Result("Bridge: steps", spread([each["steps"] for each in found], ",.0f"))


def replay(options: argparse.Namespace) -> Iterator[Result]:
    kinds = {
        "prioritized replay": ("algo=a2c_per",),
        "uniform replay": ("algo=a2c_per", "replay.alpha=0"),
        "plain A2C": ("algo=a2c",),
    }
    for kind, settings in kinds.items():
        found = _played(options, *settings, "total_steps=2000000")
        for key, rival in {"imps_vs_pass": "all-pass", "imps_vs_rival": "the rules"}.items():
            imps = spread([each[key] for each in found], "+.2f")
            yield Result(f"Bridge, 2M steps, {kind}: IMPs against {rival}", imps)


def ben(options: argparse.Namespace) -> Iterator[Result]:
    """BEN teaches the clone and judges, and no training plays against it."""
    teacher = f"teacher='ben:{_bens_bidder(options)}'"
    clones = list(runs(options.seeds, "algo=bc", *_task(options), *_ROTATING, teacher))
    found = []
    for seed, clone in zip(options.seeds, clones, strict=True):
        (run,) = runs([seed], "algo=appo", *_task(options), *_ROTATING, init_from=clone)
        found.append(_against_ben(options, run, clone.folder))
        found[-1]["seconds"] += clone.seconds
    cloned = [_against_ben(options, clone)["imps_vs_rival"] for clone in clones]
    yield Result("The clone: IMPs against BEN", spread(cloned, "+.2f"))
    each = {
        key: [one[key] for one in found] for key in ("imps_vs_rival", "imps_vs_rules", "seconds")
    }
    gains = [one[f"imps_vs_{clone.folder.name}"] for one, clone in zip(found, clones, strict=True)]
    yield Result("After self-play: IMPs against the clone", spread(gains, "+.2f"))
    yield at_least("After self-play: IMPs against BEN", each["imps_vs_rival"], "+.2f", 1.5)
    yield at_least("After self-play: IMPs against the rules", each["imps_vs_rules"], "+.2f", 2.17)
    yield at_most("Seconds of both commands", each["seconds"], ",.0f", 1200 * options.slower)


def ben_choices(options: argparse.Namespace) -> Iterator[Result]:
    """A short form of `ben`, with other opponents and another network."""
    task, teacher = (*_task(options), *_ROTATING), f"teacher='ben:{_bens_bidder(options)}'"
    by_network: dict[str, dict[str, tuple[str, ...]]] = {
        "": {
            "as tuned": (),
            "pure self-play": ("env.opponents=[self]",),
            "a pool": ("env.opponents=[self,pool,pool]", "env.pool_every=250"),
        },
        "policy=public_lstm": {"the public LSTM": ()},
    }
    for network, choices in by_network.items():
        same = (*task, *network.split())
        clones = list(runs(options.seeds, "algo=bc", *same, teacher, "total_steps=1000000"))
        for choice, settings in choices.items():
            command = ("algo=a2c_per", *same, *settings, "total_steps=3000000")
            found = [
                _against_ben(options, run)
                for seed, clone in zip(options.seeds, clones, strict=True)
                for run in runs([seed], *command, init_from=clone)
            ]
            for key, rival in {"imps_vs_rival": "BEN", "imps_vs_rules": "the rules"}.items():
                imps = spread([each[key] for each in found], "+.2f")
                yield Result(f"Short, {choice}: IMPs against {rival}", imps)
            yield Result(f"Short, {choice}: seconds", spread([x["seconds"] for x in found], ".0f"))


def ben_from_nothing(options: argparse.Namespace) -> Iterator[Result]:
    trained = runs(options.seeds, "algo=a2c_per", *_task(options), *_ROTATING)
    found = [_against_ben(options, run) for run in trained]
    errors = [each["imps_vs_rival"] / each["imps_vs_rival_sem"] for each in found]
    imps = [each["imps_vs_rival"] for each in found]
    yield at_least("From nothing: IMPs against BEN", imps, "+.2f", 0.87)
    yield at_least("From nothing: that, in standard errors", errors, "+.1f", 2)
    against_rules = [each["imps_vs_rules"] for each in found]
    yield Result("From nothing: IMPs against the rules", spread(against_rules, "+.2f"))
    yield at_most(
        "From nothing: seconds", [each["seconds"] for each in found], ",.0f", 1200 * options.slower
    )


def _against_ben(options: argparse.Namespace, run: Run, *others: Path) -> dict[str, float]:
    rivals = ",".join(f"'{name}'" for name in ("rules", *others))
    changes = (f"env.rival=ben:{_bens_bidder(options)}", f"env.other_rivals=[{rivals}]")
    return run.evaluate(_BOARDS, *changes) | {"seconds": run.seconds}


def _bens_bidder(options: argparse.Namespace) -> Path:
    return options.data / "bridge" / "ben" / "bidder.onnx"


def _played(options: argparse.Namespace, *settings: str) -> list[dict[str, float]]:
    trained = runs(options.seeds, *_task(options), *settings)
    return [run.evaluate(_BOARDS) | {"seconds": run.seconds, "steps": run.steps} for run in trained]


def _task(options: argparse.Namespace) -> list[str]:
    folder = options.data / "bridge"
    files = {"deals": folder / "dds_train_80k.npy", "eval_deals": folder / "dds_eval_10k.npy"}
    if not all(file.exists() for file in files.values()):
        raise SystemExit(f"The bridge benchmarks need {' and '.join(map(str, files.values()))}.")
    return ["env=bridge", *(f"env.{key}='{file}'" for key, file in files.items())]
