"""Measure voltrl against its targets. Run it on a quiet machine.

    python scripts/benchmark.py [NAME ...] [--seeds 1000 1001] [--repeats 3] [--data DIR]
    python scripts/benchmark.py gpu [--minutes 15] [--rehearse]

It prints a table, writes it into docs/figures/ and docs/benchmarks.md, and exits with status 1 if
a target is missed. The folder of real inputs, `--data`, has these:

- driving/, with two Waymo scenes and a folder unseen/; and driving_many/, with 201 scenes in
  training/ and 40 in validation/.
- bridge/, with dds_train_80k.npy, dds_eval_10k.npy and ben/bidder.onnx.
- recorded/, with the files that benchmarks/recorded.py names; and rice/region_yamls.
"""

import argparse
from pathlib import Path

import psutil
import torch
from benchmarks import (
    a2c,
    appo,
    driving,
    duel,
    es,
    faults,
    gpu,
    judging,
    mappo,
    off_policy,
    page,
    recorded,
    rice,
    robots,
    scaling,
    small_networks,
    suites,
    untuned,
)
from benchmarks.measuring import ROOT, TRAINED

BENCHMARKS = {
    measure.__name__: measure
    for measure in (
        *(untuned.defaults, untuned.new_tasks, untuned.time_to_mark, untuned.start_up),
        *(
            suites.control,
            suites.dmc,
            suites.dmc_more_updates,
            suites.atari,
            suites.popgym,
            suites.hidden_velocities,
            suites.picking,
        ),
        *(appo.pong, appo.breakout, appo.boxing, appo.nature, appo.cartpole, appo.rnd),
        *(recorded.offline, recorded.clones, recorded.demonstrations, recorded.door),
        recorded.hindsight,
        *(judging.planted, judging.healthy, judging.tuning),
        robots.robots,
        duel.pong_duel,
        *(driving.simulator, driving.generated_driving, driving.real_driving),
        *(driving.waymo, driving.nocturne, driving.nocturne_summary),
        *(mappo.vmas, mappo.simple_spread),
        *(a2c.bridge_simulator, a2c.bridge, a2c.replay),
        *(a2c.ben, a2c.ben_choices, a2c.ben_from_nothing),
        *(rice.rice_simulator, rice.rice),
        *(off_policy.sac, off_policy.sac_race, off_policy.choosing),
        *(off_policy.sac_forms, off_policy.sac_forms_walker),
        *(off_policy.dqn, off_policy.dqn_pong, off_policy.replay_memory),
        *(es.hopper, es.hopper_peers, es.swimmer, es.walker2d, es.es_speed, es.delay, es.maze),
        *(es.slow_worker, es.dfd),
        *(faults.kills, faults.endurance, scaling.scaling),
        *(small_networks.fusing, small_networks.fused_endurance),
        *(small_networks.rltools, small_networks.since_release),
        gpu.gpu,
    )
}
SEED_COUNTS = {"defaults": 5, "pong": 10, "hopper": 5, "swimmer": 5, "ben_choices": 1}
SEED_COUNTS |= {"sac_forms": 1, "sac_forms_walker": 1, "replay_memory": 1}
SEED_COUNTS |= {
    "popgym": 1,
    "hidden_velocities": 2,
    "dmc": 1,
    "dmc_more_updates": 1,
    "new_tasks": 1,
    "atari": 1,
    "planted": 1,
    "healthy": 2,
    "tuning": 1,
    "robots": 1,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="*",
        help=f"of {', '.join(BENCHMARKS)} (default: all, but gpu only where there is one)",
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="for learning (default: three or more, from 1000)"
    )
    parser.add_argument(
        "--tasks", nargs="+", help="only these, of defaults, time_to_mark and the suites"
    )
    parser.add_argument(
        "--sbx", type=Path, help="a Python that has sbx-rl, for cartpole and sac_race"
    )
    parser.add_argument("--d3rlpy", type=Path, help="a Python that has d3rlpy, for offline")
    parser.add_argument("--benchmarl", type=Path, help="a Python that has benchmarl, for vmas")
    parser.add_argument("--mjlab", type=Path, help="a Python that has mjlab, for robots")
    parser.add_argument("--maniskill", type=Path, help="a Python that has mani-skill, for robots")
    parser.add_argument(
        "--slower",
        type=float,
        default=1,
        help="multiply the time limits of ES, bridge and the duel, on a slower machine",
    )
    parser.add_argument(
        "--at-once",
        action="store_true",
        help="use every core, and train a command's seeds side by side on shares of them (Linux)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="of each speed comparison")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="the folder of real inputs, as described above",
    )
    parser.add_argument(
        "--write",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="put the results and their curves into docs/benchmarks.md (default: yes)",
    )
    parser.add_argument(
        "--minutes", type=float, default=15, help="gpu's time limit (default: %(default)s)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run gpu's cases on the CPU, and write nothing"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{unknown.pop()} is not a benchmark. Choose from: {', '.join(BENCHMARKS)}.")
    if options.rehearse and options.names != ["gpu"]:
        parser.error("--rehearse is for gpu alone. Run: benchmark.py gpu --rehearse")
    has_gpu = torch.cuda.is_available()
    if "gpu" in options.names and not (has_gpu or options.rehearse):
        parser.error("torch finds no GPU. To try gpu's cases on the CPU, add --rehearse.")
    names = options.names or [name for name in BENCHMARKS if name != "gpu" or has_gpu]
    process = psutil.Process()
    cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None

    print(page.HEADER)
    seeds, TRAINED.at_once = options.seeds, options.at_once
    all_met = True
    for name in names:
        if cores:
            # The other targets are for two cores, and every child inherits this.
            process.cpu_affinity(cores if name == "gpu" or options.at_once else cores[:2])
        results, options.seeds = [], seeds or list(range(1000, 1000 + SEED_COUNTS.get(name, 3)))
        try:
            for result in BENCHMARKS[name](options):
                print(page.row(result), flush=True)
                results.append(result)
                all_met &= result.met
            if options.write and not (options.rehearse or options.tasks):
                machine = gpu.machine() if has_gpu else page.machine()
                page.write(name, results, options, TRAINED, machine)
        finally:
            TRAINED.clear()
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
