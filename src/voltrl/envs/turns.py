"""PettingZoo's turn-based (AEC) games."""

from typing import Any


class OneAtATime:
    """Makes such a game look like a parallel one, whose `agents` are those to move now."""

    def __init__(self, game: Any) -> None:
        self._game = game

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self._game, "unwrapped", self._game)

    @property
    def agents(self) -> list[Any]:
        return [self._game.agent_selection] if self._game.agents else []

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        self._game.reset(seed=seed)
        return self._observations(), dict(self._game.infos)

    def step(self, moves: dict[Any, Any]) -> tuple[dict, ...]:
        game = self._game
        game.step(moves[game.agent_selection])
        tables = (game.rewards, game.terminations, game.truncations, game.infos)
        rewards, terminated, truncated, infos = map(dict, tables)
        observations = self._observations()
        # An agent that has ended gets one more turn, only to be taken out.
        while any(game.terminations[agent] or game.truncations[agent] for agent in self.agents):
            game.step(None)
        return observations, rewards, terminated, truncated, infos

    def _observations(self) -> dict[Any, Any]:
        # Also of those who wait: a time limit may make it their last.
        return {agent: self._game.observe(agent) for agent in self._game.agents}
