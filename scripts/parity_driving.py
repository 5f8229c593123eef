"""The driving simulator beside a trace of Nocturne.

Nocturne works in float32, kilometres from the origin. The tolerances are what an independent
float64 implementation needed; those for whole observations follow from them.
"""

from collections import defaultdict
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import DrivingSettings, SetupError
from voltrl.tasks.driving import DrivingEnv, full_view
from voltrl.tasks.driving.motion import ACTION_GRID

EPISODES = ("coast", "random", "track")
OBSERVED_ROWS = (0, 5, 20)
ARRAYS = ("action", "present", "state", "collision", "goal", "reward", "visible")
POSITION = 0.04

# Each block's offset, rows and width; and the columns (size, direction) of each vector in a row.
BLOCKS = {
    "vehicles": (
        full_view.VEHICLES,
        full_view.MOST_VEHICLES,
        full_view.ROW,
        [(1, 2), (0, 5), (7, 6)],
    ),
    "road points": (full_view.POINTS, full_view.MOST_POINTS, full_view.ROW, [(1, 2), (3, 4)]),
    "stop signs": (full_view.SIGNS, full_view.MOST_SIGNS, full_view.SIGN_ROW, [(1, 2)]),
}
OWN_VECTORS = [(3, 4), (0, 5)]

Differences = dict[str, tuple[float, float]]
"""By name: the worst difference, and its tolerance."""


def compare(trace: Path, scene: Path) -> Differences:
    reference = _read_trace(trace)
    objects = reference["object_index"]
    ours: dict[str, list[np.ndarray]] = defaultdict(list)
    # One spare slot, so that a vehicle too many would show.
    settings = DrivingSettings(scenes=str(scene), observation="full", max_vehicles=len(objects) + 1)
    for name in EPISODES:
        env = DrivingEnv(settings, [0])
        controlled = env.episodes[0].scene.recording.objects[env.episodes[0].controlled]
        if mismatched := len(np.setxor1d(controlled, objects)):
            return {"controllable vehicles that differ": (mismatched, 0)}
        played = _play(env, reference[f"{name}_action"], np.searchsorted(controlled, objects))
        for key, rows in played.items():
            ours[key].append(rows)
    theirs = {key: np.array([reference[f"{name}_{key}"] for name in EPISODES]) for key in ARRAYS}
    observations = ours["observation"][EPISODES.index("track")]
    shown = reference["track_present"][list(OBSERVED_ROWS)].astype(bool)
    return {
        **_compare_steps({key: np.array(ours[key]) for key in ARRAYS[1:]}, theirs),
        **_compare_observations(observations[shown], reference["track_obs"][shown]),
    }


def _read_trace(path: Path) -> dict[str, np.ndarray]:
    wanted = [
        "object_index",
        "track_obs",
        *(f"{name}_{key}" for name in EPISODES for key in ARRAYS),
    ]
    try:
        arrays = np.load(path)
        return {key: arrays[key] for key in wanted}
    except (KeyError, IndexError, ValueError, EOFError, BadZipFile) as error:
        raise SetupError(
            f"{path} is not a driving trace ({error}). Give TRACE.npz first."
        ) from error


def _play(env: DrivingEnv, actions: np.ndarray, slots: np.ndarray) -> dict[str, np.ndarray]:
    """A trace's arrays for one episode, with the vehicles in these slots as its columns."""
    rows: dict[str, list[np.ndarray]] = defaultdict(list)
    step, reward = env.reset(), np.zeros(len(slots))
    for row in range(len(actions) + 1):
        if row:
            action = np.zeros(step[AGENTS].shape[1], int)
            action[slots] = actions[row - 1]
            step[AGENTS, "action"] = torch.tensor(
                np.column_stack(np.unravel_index(action, ACTION_GRID))
            )[None]
            step = env.step(step)["next"]
            reward = step[AGENTS, "reward"][0].numpy()[slots]
        cars, seen = env.worlds.vehicles[0, slots], step[AGENTS, "observation"][0].numpy()[slots]
        x, y = env.episodes[0].scene.recording.origin
        rows["state"].append(
            np.column_stack([cars["x"] + x, cars["y"] + y, cars["heading"], cars["speed"]])
        )
        rows["present"].append(cars["present"])
        rows["collision"].append(cars["collision"])
        rows["goal"].append(cars["at_goal"])
        rows["reward"].append(reward)
        rows["visible"].append(
            np.array([[len(_rows(own, block)) for block in BLOCKS] for own in seen])
        )
        if row in OBSERVED_ROWS:
            rows["observation"].append(seen)
    return {key: np.array(each) for key, each in rows.items()}


def _compare_steps(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> Differences:
    present = theirs["present"].astype(bool)
    gap = {key: np.abs(ours[key][present].astype(float) - theirs[key][present]) for key in ours}
    x, y, heading, speed = gap["state"].T
    vehicles, points, signs = gap["visible"].T
    slack = np.maximum(2, 0.01 * theirs["visible"][present][:, 1])
    return {
        "present flags that differ": ((ours["present"] != present).sum(), 0),
        "collision flags that differ": ((gap["collision"] > 0).sum(), 0),
        "goal flags that differ": ((gap["goal"] > 0).sum(), 0),
        "position": (np.maximum(x, y).max(), POSITION),
        "heading": (np.abs(np.angle(np.exp(1j * heading))).max(), 1e-4),
        "speed": (speed.max(), 1e-4),
        "reward": (gap["reward"].max(), 2e-4),
        "stop-sign counts that differ": ((signs > 0).sum(), 0),
        "share of vehicle counts that differ": ((vehicles > 0).mean(), 0.05),
        "share of road-point counts off by over 1% and 2": ((points > slack).mean(), 0.02),
    }


def _compare_observations(ours: np.ndarray, theirs: np.ndarray) -> Differences:
    own = [_as_vectors(each[:, : full_view.VEHICLES], OWN_VECTORS) for each in (ours, theirs)]
    lights = slice(full_view.POINTS + full_view.MOST_POINTS * full_view.ROW, full_view.SIGNS)
    differences = {
        "observation: own block": (np.abs(own[0] - own[1]).max(), 2 * POSITION),
        "observation: traffic lights": (np.abs(ours[:, lights] - theirs[:, lights]).max(), 0.0),
    }
    for block, tolerance in zip(BLOCKS, (0.05, 0.02, 0.0), strict=True):
        # Equally distant rows may swap, so each is matched to its likeliest twin.
        unmatched, disorder = [np.zeros(0, bool)], 0
        for mine, reference in zip(ours, theirs, strict=True):
            a, b = (_as_vectors(_rows(each, block), BLOCKS[block][3]) for each in (mine, reference))
            gaps = np.abs(a[:, None] - b[None]).max(-1, initial=0)
            unmatched += [gaps.min(axis, initial=np.inf) > 2 * POSITION for axis in (0, 1)]
            disorder += (np.diff(_rows(mine, block)[:, 1]) < 0).sum()
        flags = np.concatenate(unmatched)
        # A trace has few whole observations, in which one row on a border is no fault.
        share = max(flags.sum() - 1, 0) / max(len(flags), 1)
        differences[f"observation: share of {block} unmatched"] = (share, tolerance)
        differences[f"observation: {block} out of order"] = (disorder, 0)
    return differences


def _rows(observation: np.ndarray, block: str) -> np.ndarray:
    offset, count, width, _ = BLOCKS[block]
    rows = observation[offset : offset + count * width].reshape(count, width)
    return rows[rows[:, 0] == 1]


def _as_vectors(rows: np.ndarray, vectors: list[tuple[int, int]]) -> np.ndarray:
    """Each direction as x and y, so that ±π agree and that of a zero vector does not count."""
    parts = [np.delete(rows, [direction for _, direction in vectors], 1)]
    for size, direction in vectors:
        parts += [
            rows[:, size] * np.cos(rows[:, direction]),
            rows[:, size] * np.sin(rows[:, direction]),
        ]
    return np.column_stack(parts)
