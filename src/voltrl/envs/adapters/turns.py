"""PettingZoo's turn-based (AEC) games."""

from copy import deepcopy
from typing import Any

from voltrl.settings import SetupError

_TABLES = ("rewards", "terminations", "truncations", "infos")


class OneAtATime:
    """Makes a turn-based game look like a parallel one, whose `agents` are to move now."""

    def __init__(self, game: Any) -> None:
        self.env = game

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def agents(self) -> list[Any]:
        return [self.env.agent_selection] if self.env.agents else []

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self.env.reset(seed=seed)
        if absent := [
            n for n in ("agents", "agent_selection", *_TABLES) if not hasattr(self.env, n)
        ]:
            raise SetupError(
                f"{type(self.unwrapped).__name__} has no {absent[0]}. Set it in reset."
            )
        return self._observations(), dict(self.env.infos)

    def step(self, moves: dict[Any, Any]) -> tuple[dict, ...]:
        game = self.env
        game.step(moves[game.agent_selection])
        rewards, terminated, truncated, infos = (dict(getattr(game, name)) for name in _TABLES)
        observations = self._observations()
        # An agent that has ended gets one more turn, only to be taken out.
        for _ in range(len(game.agents) + 1):
            if not any(
                game.terminations[agent] or game.truncations[agent] for agent in self.agents
            ):
                return observations, rewards, terminated, truncated, infos
            game.step(None)
        raise SetupError(
            f"{type(self.unwrapped).__name__} keeps an agent that has ended. Begin its step with: "
            "if that agent is terminated or truncated, return self._was_dead_step(action)."
        )

    def _observations(self) -> dict[Any, Any]:
        # Also of those who wait: a time limit may make it their last.
        # Each is copied at once, since `observe` may fill the same array for them all.
        return {agent: deepcopy(self.env.observe(agent)) for agent in self.env.agents}
