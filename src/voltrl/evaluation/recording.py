"""A policy at play, as an animated GIF."""

import math
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from itertools import islice
from typing import Literal

import numpy as np
import torch

from voltrl.envs.making import make_env
from voltrl.evaluation.episodes import evaluation_mode, own_streams
from voltrl.policies.actor import Actor
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings
from voltrl.utils.errors import missing_extra

_LONGEST_SIDE = 720
# Browsers slow down a GIF whose frames are shorter than this.
_SHORTEST_FRAME_MS = 20


class Recorder:
    """Holds one environment, as evaluation would make it. Each call of `gif` starts anew in it."""

    def __init__(self, env: EnvSettings, seed: int) -> None:
        try:
            from PIL import Image
        except ModuleNotFoundError as error:
            raise missing_extra("Recording", "record") from error
        self._images = Image
        self._seed = seed
        with own_streams(seed):
            self._env = make_env(replace(env.for_eval(), render=True), [seed])
            self._env.use_global_state(central=False)
            # An environment that cannot render must fail now, and not in the middle of a run.
            self._env.render()

    def gif(
        self, policy: Policy, episodes: int, max_steps: int, deterministic: bool | Literal["auto"]
    ) -> bytes:
        """A GIF of that many episodes in a row, cut off after `max_steps` in all."""
        policy.env_spec.require_compatible(self._env.env_spec)
        frames = []
        with own_streams(self._seed, 1), evaluation_mode(policy):
            shown = self._frames(policy, episodes, bool(deterministic))
            for pixels in islice(shown, max_steps + 1):
                frame = self._images.fromarray(pixels)
                frame = frame.reduce(math.ceil(max(frame.size) / _LONGEST_SIDE))
                frames.append(frame.quantize(method=self._images.Quantize.FASTOCTREE))
        duration = max(_SHORTEST_FRAME_MS, round(1000 / self._env.steps_per_second, -1))
        file = BytesIO()
        frames[0].save(
            file, "GIF", append_images=frames[1:], save_all=True, duration=duration, loop=0
        )
        return file.getvalue()

    def close(self) -> None:
        self._env.close()

    @torch.no_grad()
    def _frames(self, policy: Policy, episodes: int, deterministic: bool) -> Iterator[np.ndarray]:
        actor = Actor(policy, self._env, self._seed, deterministic)
        for _ in range(episodes):
            step = self._env.reset()
            yield self._env.render()
            while not step["done"][0]:
                step = self._env.step(actor(step))["next"]
                yield self._env.render()
