"""Driving as a `BatchedEnv`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, WEIGHT, AgentGroup, EnvSpec
from voltrl.envs.seeds import Purpose, purpose_of
from voltrl.tasks.driving import compact_view, full_view, motion, summary_view, tracked_view
from voltrl.tasks.driving.motion import Worlds
from voltrl.tasks.driving.picture import Camera
from voltrl.tasks.driving.scene import DT, SAMPLES, WARM_UP, Scene, draw_shifts, mirrored, shifted
from voltrl.tasks.driving.settings import DrivingSettings
from voltrl.tasks.driving.supply import SceneKey, SceneSupply, check_files

IDLE = "idle_"
"""The prefix of the metrics of the baseline, in which no vehicle steers or accelerates."""
_STATE_SIZE = 5
_VIEWS = {
    "compact": compact_view,
    "tracked": tracked_view,
    "full": full_view,
    "sets": full_view,
    "summary": summary_view,
}


@dataclass
class Episode:
    """What one environment is playing now."""

    key: SceneKey
    scene: Scene
    number: int
    """How many episodes have been played in a row in this scene, including this one."""
    controlled: np.ndarray
    """For each slot in use, the index of its vehicle in the scene."""
    mirrored: bool
    shifts: list[int]
    """Under `stagger`, how many samples each vehicle of `scene` is moved along its log."""
    baseline: dict[str, float] = field(default_factory=dict)
    camera: Camera | None = None


class DrivingEnv(BatchedEnv):
    """A batch of traffic scenes, in which each controlled vehicle is an agent.

    The end of the log is a termination and no truncation, since the goal had to be reached by then.
    """

    steps_per_second = 1 / DT
    size_settings = ("max_vehicles", "observation")

    @staticmethod
    def bytes_per_env(settings: DrivingSettings) -> int:
        view = _VIEWS[settings.observation]
        # Each step writes its float32 observations beside the last ones.
        return settings.max_vehicles * 2 * 4 * view.SIZE

    def __init__(self, settings: DrivingSettings, seeds: Sequence[int]) -> None:
        view = _VIEWS[settings.observation]
        slots = settings.max_vehicles
        self._as_sets = settings.observation == "sets"
        observation = full_view.sets_space() if self._as_sets else Box(-np.inf, np.inf, [view.SIZE])
        accelerations, steering_angles, head_angles = motion.ACTION_GRID
        action = MultiDiscrete(
            [accelerations, steering_angles, head_angles if settings.turn_head else 1]
        )
        group = AgentGroup(observation, action, slots, takes_turns=True)
        spec = EnvSpec(
            {AGENTS: group},
            state=Box(-np.inf, np.inf, (_STATE_SIZE,)),
            metrics=metric_names(settings),
            score="goal_rate",
        )
        super().__init__(spec, len(seeds), settings.max_episode_steps)
        self._settings = settings
        tracked = settings.observation == "tracked"
        self._rules = motion.Rules(
            settings.remove_at_goal,
            settings.remove_on_collision,
            float(settings.collision_penalty),
            settings.shaping != "none",
            settings.shaping == "bonus",
            settings.turn_head,
            tracked and not settings.turn_head,
            float(settings.log_reward),
        )
        self._look, self._shape = view.observe, (len(seeds), slots, view.SIZE)
        self._random = np.random.default_rng(list(seeds))
        self._supply = SceneSupply(settings, self._random, seeds)
        if self._supply.in_order:
            self.distinct_episodes = len(self._supply.files)
        elif purpose_of(seeds[0]) is Purpose.PROBE:
            check_files(self._supply.files, settings.checked_mb)
        self.worlds = Worlds.empty(len(seeds), slots, remembering=tracked)
        self.episodes: dict[int, Episode] = {}
        self._observations = np.empty(self._shape, np.float32)
        self.reset_envs(torch.ones(len(seeds), dtype=torch.bool))

    def observe(self) -> Tree:
        cars = self._slots()
        active = self._in_use() & cars["present"] & ~cars["leaving"]
        seen = torch.from_numpy(self._observations)
        own = {
            "observation": full_view.as_sets(seen) if self._as_sets else seen,
            "active_mask": torch.from_numpy(active),
        }
        return {AGENTS: own, **({"state": self._state(active)} if self.shows_own_state else {})}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        done = motion.step(self.worlds, actions[AGENTS].contiguous().numpy(), self._rules)
        self._observations = np.empty(self._shape, np.float32)
        self._look(self.worlds, np.arange(self.num_envs), self._observations)

        cars = self._slots()
        present = self._in_use() & cars["present"]
        reward = np.where(present, cars["reward"], 0).astype(np.float32)
        if self._settings.team_reward:
            reward = present * reward.sum(1, keepdims=True)
        own = {"reward": reward, "terminated": present & (cars["leaving"] | done[:, None])}
        return {
            "done": torch.from_numpy(done),
            "metrics": self._metrics(done),
            AGENTS: {key: torch.from_numpy(array) for key, array in own.items()},
        }

    def reset_envs(self, which: Tensor) -> None:
        scenes = np.flatnonzero(which.numpy())
        for index in scenes.tolist():
            last = self.episodes.get(index)
            in_a_row = 1 if self._settings.scene_pool else self._settings.episodes_per_scene
            if last is None or last.number >= in_a_row:
                (key, scene), number = self._supply.draw(index), 1
                mirror = self._settings.mirror and self._random.random() < 0.5
                scene = mirrored(scene) if mirror else scene
            else:
                key, scene, number, mirror = last.key, last.scene, last.number + 1, last.mirrored
            chosen = self._random.permutation(scene.controllable)[: self._settings.max_vehicles]
            stagger = self._settings.stagger
            shifts = draw_shifts(scene, chosen, self._random).tolist() if stagger else []
            self._begin(index, Episode(key, scene, number, np.sort(chosen), mirror, shifts))
        self._look_again(scenes)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._random, self.episodes = np.random.default_rng(list(seeds)), {}
        self._supply = SceneSupply(self._settings, self._random, seeds)
        super().reseed(seeds)

    def split_list(self, purpose: Purpose) -> None:
        files = self._supply.files
        if self._supply.in_order and self._settings.hold_out and len(files) > 1:
            middle = len(files) // 2
            self._supply.files = files[middle:] if purpose is Purpose.TEST else files[:middle]
            self.distinct_episodes = len(self._supply.files)

    def rewind(self, total_envs: int) -> None:
        self._supply.rewind(total_envs)

    def render(self) -> np.ndarray:
        episode = self.episodes[0]
        episode.camera = episode.camera or Camera(episode.scene, episode.controlled)
        counts = self.worlds.counts[0]
        return episode.camera.draw(self.worlds.vehicles[0, : counts["vehicles"]])

    def save_simulation(self) -> Tree:
        episodes = [
            {
                "key": episode.key,
                "number": episode.number,
                "mirrored": episode.mirrored,
                "shifts": episode.shifts,
                "controlled": episode.controlled.tolist(),
                "sample": int(counts["sample"]),
                "vehicles": _columns(self.worlds.vehicles[index, : counts["vehicles"]]),
                "sightings": _columns(
                    self.worlds.sightings[index, : counts["vehicles"], : counts["controlled"]]
                ),
            }
            for (index, episode), counts in zip(
                self.episodes.items(), self.worlds.counts, strict=True
            )
        ]
        random = self._random.bit_generator.state
        return {"episodes": episodes, "random": random, "supply": self._supply.state_dict()}

    def load_simulation(self, saved: Tree) -> None:
        self._random.bit_generator.state = saved["random"]
        self._supply.load_state_dict(saved["supply"])
        for index, own in enumerate(saved["episodes"]):
            scene, mirror = self._supply.load(own["key"]), own.get("mirrored", False)
            scene, controlled = mirrored(scene) if mirror else scene, np.array(own["controlled"])
            shifts = own.get("shifts", [])
            self._begin(
                index, Episode(own["key"], scene, own["number"], controlled, mirror, shifts)
            )
            self.worlds.counts[index]["sample"] = own["sample"]
            for name, column in own["vehicles"].items():
                self.worlds.vehicles[name][index, : len(column)] = column.numpy()
            for name, grid in own.get("sightings", {}).items():
                self.worlds.sightings[name][index, : len(grid), : grid.shape[1]] = grid.numpy()
        self._look_again(np.arange(self.num_envs))

    def _begin(self, index: int, episode: Episode) -> None:
        last, self.episodes[index] = self.episodes.get(index), episode
        if last is None or last.scene is not episode.scene:
            edges_only = _VIEWS[self._settings.observation] in (compact_view, tracked_view)
            self.worlds = self.worlds.with_roads(index, episode.scene, edges_only)
        scene = (
            shifted(episode.scene, np.array(episode.shifts)) if episode.shifts else episode.scene
        )
        self.worlds = self.worlds.with_traffic(index, scene, episode.controlled)
        if self._settings.baseline:
            idle = motion.after_doing_nothing(
                self.worlds, index, self._rules, self.time_limit or SAMPLES
            )
            episode.baseline = episode_metrics(idle, IDLE)

    def _look_again(self, scenes: np.ndarray) -> None:
        """Renew the observations of these scenes."""
        # The last observations have been handed out, so the new ones go into a copy.
        self._observations = self._observations.copy()
        self._look(self.worlds, scenes, self._observations)

    def _slots(self) -> np.ndarray:
        """The vehicles [envs, slots]. A slot that is not `_in_use` holds some other record."""
        return self.worlds.vehicles[:, : self._settings.max_vehicles]

    def _in_use(self) -> np.ndarray:
        """Flags the slots [envs, slots] that have a controlled vehicle."""
        return np.arange(self._settings.max_vehicles) < self.worlds.counts["controlled"][:, None]

    def _state(self, driving: np.ndarray) -> Tensor:
        """The critic's state: time left, traffic, and the mean speed and distance to the goal."""
        cars, counts = self._slots(), self.worlds.counts
        number = driving.sum(1)
        to_goal = np.abs(cars["goal_x"] - cars["x"] + 1j * (cars["goal_y"] - cars["y"]))
        means = [(x * driving).sum(1) / np.maximum(number, 1) for x in (cars["speed"], to_goal)]
        time_left = (SAMPLES - 1 - counts["sample"]) / (SAMPLES - 1 - WARM_UP)
        columns = [time_left, counts["vehicles"] - counts["controlled"], number, *means]
        return torch.from_numpy(np.stack(columns, 1, dtype=np.float32))

    def _metrics(self, done: np.ndarray) -> dict[str, Tensor]:
        names = self.env_spec.metrics
        if self.time_limit is not None:
            done = done | (self.episode_steps.numpy() + 1 >= self.time_limit)
        table = np.zeros((len(names), self.num_envs), np.float32)
        for index in np.flatnonzero(done).tolist():
            episode = self.episodes[index]
            cars = self.worlds.vehicles[index, : len(episode.controlled)]
            found = episode_metrics(cars) | episode.baseline
            table[:, index] = [found[name] for name in names]
        return dict(zip(names, torch.from_numpy(table), strict=True))


def _columns(records: np.ndarray) -> dict[str, Tensor]:
    """A structured array as a dict of tensors, for a checkpoint."""
    return {name: torch.from_numpy(records[name].copy()) for name in records.dtype.names or ()}


def metric_names(settings: DrivingSettings) -> tuple[str, ...]:
    names = ["goal_rate", "collision_rate"]
    if not (settings.remove_at_goal or settings.remove_on_collision):
        names += ["ade", "fde"]
    if settings.baseline:
        names += [IDLE + name for name in names]
    # Weighted so that every vehicle counts the same, however many share its scene.
    return ("vehicles", *names, *(name + WEIGHT for name in names))


def episode_metrics(vehicles: np.ndarray, prefix: str = "") -> dict[str, float]:
    """The mean metrics of an episode's controlled vehicles, each weighted by their number."""
    each = {
        "goal_rate": vehicles["arrived"],
        "collision_rate": vehicles["crashed"],
        "ade": vehicles["strayed"] / np.maximum(vehicles["compared"], 1),
        "fde": vehicles["last_strayed"],
    }
    count = len(vehicles)
    metrics = {prefix + name: float(column.sum()) / count for name, column in each.items()}
    return {"vehicles": count, **metrics, **{name + WEIGHT: count for name in metrics}}
