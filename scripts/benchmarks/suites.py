"""One set of defaults on public suites, and on tasks that need a memory or a choice among items."""

import argparse
import os
from collections.abc import Iterator
from statistics import fmean
from unittest.mock import patch

from benchmarks.measuring import (
    Result,
    at_least,
    at_most,
    last_scores,
    runs_on_one_core_each,
    spread,
    with_puzzles,
)

_DMC_FOR_TUNING = (
    *("cartpole-swingup_sparse", "pendulum-swingup", "finger-turn_hard", "cheetah-run"),
    *("walker-run", "hopper-hop", "reacher-hard"),
)
_DMC_HELD_OUT = (
    *("cartpole-swingup", "acrobot-swingup", "ball_in_cup-catch", "finger-spin"),
    *("walker-walk", "quadruped-walk", "fish-swim"),
)
# POPGym's best for RepeatPrevious beyond Easy, and otherwise its GRU's, each after 15M steps.
_POPGYM = {
    "repeat_previous:RepeatPreviousEasy total_steps=200000": 1.0,
    "repeat_previous:RepeatPreviousMedium total_steps=200000": 0.789,
    "repeat_previous:RepeatPreviousHard total_steps=200000": 0.191,
    "count_recall:CountRecallEasy total_steps=1499136": 0.177,
    # POPGym's baselines see their previous action too, without which the noise cannot be filtered.
    "noisy_position_only_cartpole:NoisyPositionOnlyCartPoleEasy total_steps=1499136 "
    "env.wrappers=[popgym.wrappers.PreviousAction]": 0.995,
}
# MR.Q's means after 500,000 decisions with sticky actions, from its results/atari_results.txt.
_ATARI = {"pong": 11.2, "breakout": 19, "boxing": 94, "qbert": 3525, "name_this_game": 6246}
_ATARI_COMMAND = (
    "algo=ppo env=atari env.id={} env.sticky_actions=0.25 total_steps=499712 env.num_envs=16 "
    "env.frame_size=45 policy.conv=[[16,6,3],[32,4,2]] policy.conv_features=128 "
    "policy.layer_norm=true policy.min_pixel_std=0.016 algo.optimizer=soap algo.lr=0.003 "
    "algo.max_precondition_dim=1200 algo.epochs=2 algo.minibatch_size=128 algo.gae_lambda=0.8 "
    "algo.clip=0.3 algo.value_weight=4 algo.sil_weight=0.5 algo.sil_batch_size=32 "
    "algo.sil_min_return=0.5 env.terminal_on_life_loss=true eval.every_steps=499712 "
    "eval.episodes=16 eval.deterministic=true eval.max_episode_steps=10000"
)


def dmc(options: argparse.Namespace) -> Iterator[Result]:
    tasks = options.tasks or (*_DMC_FOR_TUNING, *_DMC_HELD_OUT)
    command = "algo=sac env=dmc env.id={} total_steps=100000"
    found = runs_on_one_core_each(options.seeds, command, tasks)
    means = {}
    for task, trained in found.items():
        means[task] = fmean(scores := last_scores(trained))
        yield Result(task, spread(scores, ".0f"))
    for name, half in {"for tuning": _DMC_FOR_TUNING, "held out": _DMC_HELD_OUT}.items():
        if set(half) <= means.keys():
            yield Result(f"Mean of the seven {name}", f"{fmean(map(means.__getitem__, half)):.0f}")
    yield at_least("Mean of all", [fmean(means.values())], ".0f", 600)
    longest = max(run.seconds for trained in found.values() for run in trained)
    yield Result("Seconds of the longest run", f"{longest:.0f}", "at most 300", longest <= 300)


def dmc_more_updates(options: argparse.Namespace) -> Iterator[Result]:
    tasks = options.tasks or (*_DMC_FOR_TUNING, *_DMC_HELD_OUT)
    command = "algo=sac env=dmc env.id={} total_steps=100000 replay.updates_per_step=1"
    found = runs_on_one_core_each(options.seeds, command, tasks)
    for task, trained in found.items():
        seconds = max(run.seconds for run in trained)
        yield Result(task, f"{spread(last_scores(trained), '.0f')} in {seconds:.0f} s")
    yield Result("Their mean", f"{fmean(fmean(last_scores(x)) for x in found.values()):.0f}")


def atari(options: argparse.Namespace) -> Iterator[Result]:
    for game, trained in runs_on_one_core_each(
        options.seeds, _ATARI_COMMAND, options.tasks or [*_ATARI]
    ).items():
        yield at_least(f"{game}: score", last_scores(trained), ",.1f", _ATARI[game])
        yield at_most(f"{game}: seconds", [run.seconds for run in trained], ",.0f", 1800)


def popgym(options: argparse.Namespace) -> Iterator[Result]:
    names = {task: task.split()[0].partition(":")[2] for task in _POPGYM}
    tasks = [task for task in _POPGYM if not options.tasks or names[task] in options.tasks]
    command = "algo=ppo policy=lmu env=gym env.id=popgym.envs.{} eval.every_steps=1500000"
    for task, trained in runs_on_one_core_each(
        options.seeds, f"{command} eval.episodes=100", tasks
    ).items():
        name = f"{names[task]} after {trained[0].steps:,} steps"
        yield at_least(name, last_scores(trained), ".3f", _POPGYM[task])


def control(options: argparse.Namespace) -> Iterator[Result]:
    marks = {"Pusher-v5": -40, "HalfCheetah-v5": 2000}
    # The most whole rollouts that fit in 300,000 steps.
    command = "algo=ppo env=gym env.id={} total_steps=299008 eval.every_steps=299008"
    command += " eval.episodes=20"
    for task, trained in runs_on_one_core_each(options.seeds, command, [*marks]).items():
        yield at_least(f"{task}: return", last_scores(trained), ",.0f", marks[task])


def hidden_velocities(options: argparse.Namespace) -> Iterator[Result]:
    tasks = {
        "algo=sac env.id=puzzles:pendulum_without_velocity total_steps=20000": "Pendulum, SAC",
        "algo=dqn env.id=puzzles:cartpole_without_velocities total_steps=40000": "CartPole, DQN",
    }
    with patch.dict(os.environ, PYTHONPATH=with_puzzles()):
        found = runs_on_one_core_each(
            options.seeds, "env=gym {} policy=gru eval.episodes=30", [*tasks]
        )
    for task, trained in found.items():
        yield Result(tasks[task], spread(last_scores(trained), ".0f"))


def picking(options: argparse.Namespace) -> Iterator[Result]:
    command = "{} env=gym env.id=puzzles:ShortestJob env.max_items=40"
    algos = {"algo=ppo total_steps=30000": "PPO", "algo=dqn total_steps=8000": "DQN"}
    with patch.dict(os.environ, PYTHONPATH=with_puzzles()):
        for algo, trained in runs_on_one_core_each(options.seeds, command, [*algos]).items():
            for fewest, most in ((2, 20), (21, 40)):
                sizes = (f"env.kwargs.fewest={fewest}", f"env.kwargs.most={most}", "--trust")
                right = [run.evaluate(2000, *sizes)["return_mean"] for run in trained]
                yield at_least(f"{algos[algo]}: {fewest} to {most} jobs", right, ".3f", 0.95)
