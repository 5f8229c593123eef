"""PettingZoo's two-player Pong."""

from collections.abc import Sequence

import numpy as np
import torch
from ale_py import roms
from gymnasium.spaces import Box
from pettingzoo.atari.base_atari_env import ParallelAtariEnv
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import PongDuelSettings

_CLASSIC_FOR_TWO = 4
_MOST_IDLE_FRAMES = 30
# A player loses a point, which nobody wins, each time that it has held the ball for this long.
_FRAMES_PER_FINE = 120
_COURT = slice(34, 194)


class PongDuelEnv(BatchedEnv):
    """Pong for two. The second player sees the screen mirrored, so one policy suits both sides.

    In self-play the points cancel out, so the score is a game's length, which grows with rallies.
    It leaves out time spent refusing to serve, which would otherwise be the way to a long game.
    """

    size_settings = ("frame_size", "frame_stack")

    @staticmethod
    def bytes_per_env(settings: PongDuelSettings) -> int:
        # The emulator takes 500 KB. The stack of frames is held once, and once for each player.
        return 500_000 + 3 * settings.frame_stack * settings.frame_size**2

    def __init__(self, settings: PongDuelSettings, seeds: Sequence[int]) -> None:
        rom = roms.get_rom_path("pong")
        assert rom is not None
        games = [
            ParallelAtariEnv(
                "pong",
                num_players=2,
                mode_num=_CLASSIC_FOR_TWO,
                seed=seed,
                # The cheapest observation, since the screen is read only for frames that are shown.
                obs_type="ram",
                max_cycles=2**62,
                auto_rom_install_path=str(rom.parent),
            )
            for seed in seeds
        ]
        players = games[0].possible_agents
        shape = (settings.frame_stack, settings.frame_size, settings.frame_size)
        group = AgentGroup(
            Box(0, 255, shape, np.uint8), games[0].action_space(players[0]), 2, sides=(0, 1)
        )
        score = "length_in_play" if settings.rival in ("auto", None) else "return"
        spec = EnvSpec({AGENTS: group}, metrics=("length_in_play",), score=score)
        super().__init__(spec, len(seeds), settings.max_episode_steps)
        self.steps_per_second = 60 / settings.frame_skip
        self._settings = settings
        self._games = games
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self._frames = torch.zeros(len(seeds), *shape, dtype=torch.uint8)
        self._in_play = torch.zeros(len(seeds))
        self.reset_envs(torch.ones(len(seeds), dtype=torch.bool))

    def observe(self) -> Tree:
        return {AGENTS: {"observation": torch.stack([self._frames, self._frames.flip(-1)], 1)}}

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        reward = np.zeros((self.num_envs, 2), np.float32)
        for game, moves, earned in zip(self._games, actions[AGENTS].numpy(), reward, strict=True):
            # PettingZoo's own step would also read the memory and the lives after every frame.
            joysticks = game.action_mapping[moves]
            for _ in range(self._settings.frame_skip):
                if not game.ale.game_over():
                    earned += game.ale.act(joysticks)
        self._frames = torch.cat([self._frames[:, 1:], self._screens(self._games)], 1)
        done = torch.tensor([game.ale.game_over() for game in self._games])
        fines = -torch.from_numpy(reward.sum(1))
        self._in_play += 1 - fines * _FRAMES_PER_FINE / self._settings.frame_skip
        metrics = {"length_in_play": self._in_play.clone()}
        own = {"reward": torch.from_numpy(reward)}
        if self._settings.terminal_on_reward:
            own["terminated"] = (own["reward"].any(1) | done)[:, None].repeat(1, 2)
        return {"done": done, "metrics": metrics, AGENTS: own}

    def reset_envs(self, which: Tensor) -> None:
        for index in which.nonzero()[:, 0].tolist():
            game = self._games[index]
            game.reset()
            self._in_play[index] = 0
            for _ in range(1 + self._randoms[index].integers(_MOST_IDLE_FRAMES)):
                game.step({})
            self._frames[index] = self._screens([game])[0]

    def reseed(self, seeds: Sequence[int]) -> None:
        for game, seed in zip(self._games, seeds, strict=True):
            game.reset(seed=seed)
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self.reset_envs(torch.ones(self.num_envs, dtype=torch.bool))

    def render(self) -> np.ndarray:
        return self._games[0].ale.getScreenRGB()

    def _screens(self, games: list[ParallelAtariEnv]) -> Tensor:
        """The screens [games, 1, size, size]. Pong does not flicker, so one frame is enough."""
        lines = _COURT if self._settings.crop else slice(None)
        screens = np.stack([game.ale.getScreenGrayscale()[None, lines, :, 0] for game in games])
        return adaptive_avg_pool2d(torch.tensor(screens).float(), self._settings.frame_size).byte()
