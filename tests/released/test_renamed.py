"""Subclasses that were written with the names of release 0.1.0."""

from dataclasses import dataclass, replace

import pytest
import torch
from gymnasium.spaces import Discrete
from harness import fit, tiny
from voltrl.envs.layout import AGENTS, Group, Layout

import voltrl
from voltrl.envs.contract import BatchedEnv
from voltrl.settings import EnvSettings, GymSettings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def trained(monkeypatch, kind, subclass, env=None, **options):
    monkeypatch.setattr(voltrl, kind.upper(), subclass, raising=False)
    return fit(env or tiny("Recall"), 3, kind=kind, **options)


def assert_same_weights(one, another):
    torch.testing.assert_close(one.policy.state_dict(), another.policy.state_dict())


def test_an_old_override_is_pointed_to_the_new_name():
    with pytest.warns(DeprecationWarning, match=r"Mine overrides descend \(now optimize\)"):

        class Mine(voltrl.APPO):
            def descend(self, loss):
                pass


@pytest.mark.parametrize("kind", ["appo", "mappo", "a2c"])
def test_rewards_can_be_edited_through_experience(kind, monkeypatch):
    class Doubled(getattr(voltrl, kind.upper())):
        def experience(self, groups, chunk_length=1):
            found = super().experience(groups, chunk_length=chunk_length)
            for group in found:
                assert group.rows["choice"].shape[:2] == group.valid.shape
                group.rows["reward"] = 2 * group.rows["reward"]
            return found

        def estimate(self, group, now):
            return super().estimate(now=now, group=group)

    wanted = fit(tiny("Recall"), 3, kind=kind, algo={"reward_scale": 2})
    wanted.policy.groups[0].value_head.reward_scale.fill_(1)
    assert_same_weights(trained(monkeypatch, kind, Doubled), wanted)


def test_a_mixin_and_its_subclass_reach_the_algorithms_own_method(monkeypatch):
    calls = []

    class Counting:
        def clipped_together(self):
            calls.append(len(parts := super().clipped_together()))
            return parts

    class Again(type("Mixed", (Counting, voltrl.MAPPO), {})):
        def clipped_together(self):
            calls.append("again")
            return super().clipped_together()

    trained(monkeypatch, "mappo", Again)
    # MAPPO clips its actor and its critic apart.
    assert calls == ["again", 2]


def test_a_loop_over_minibatches_of_ones_own_is_used(monkeypatch):
    class Once(voltrl.APPO):
        def descend_in_minibatches(self, groups, size, epochs, summed_loss):
            super().descend_in_minibatches(groups, size, 1, summed_loss)

    assert_same_weights(
        trained(monkeypatch, "appo", Once), fit(tiny("Recall"), 3, algo={"epochs": 1})
    )


def test_a_whole_training_step_of_ones_own_runs(monkeypatch):
    class Own(voltrl.A2C):
        def training_step(self, rollout, batch_idx):
            metrics, groups = self.lag(rollout), self.experience(rollout.groups)
            self.note(steps=rollout.groups["agents"].rows["valid"].sum())
            self.update(
                groups=groups, weights=[group.score_whole().value * 0 + 1 for group in groups]
            )
            self.update_normalizers(groups)
            self.progress.updates += 1
            self.finish_step(rollout.env_steps, rollout.episodes, metrics | self.noted())

    wanted = fit(tiny("Recall"), 3, kind="a2c")
    run = trained(monkeypatch, "a2c", Own)
    assert run.column("learn/steps") == [128] * 3
    assert_same_weights(run, wanted)


def test_held_out_still_chooses_what_is_evaluated():
    @dataclass
    class Shorter(GymSettings):
        def held_out(self):
            return replace(self, max_episode_steps=2)

    assert fit(Shorter("tiny_envs:Endless-v0", 2, 5), 1).score == 2


def test_an_environment_of_the_old_contract_takes_turns(monkeypatch):
    class Turns(BatchedEnv):
        def __init__(self, settings, seeds):
            group = Group(Discrete(2), Discrete(2), agents=2, takes_turns=True)
            super().__init__(Layout({AGENTS: group}), len(seeds))

        def observe(self):
            acts = self.episode_steps[:, None] % 2 == torch.arange(
                self.layout.groups[AGENTS].agents
            )
            return {AGENTS: {"observation": acts.long(), "acts": acts, "clear_memory": acts}}

        def advance(self, actions):
            done = self.episode_steps == 3
            ended = done[:, None].expand(-1, 2)
            own = {"reward": ended.float(), "terminated": ended, "truncated": ended & False}
            return {"done": done, AGENTS: own}

        def restart(self, which):
            pass

    monkeypatch.setattr(voltrl, "Turns", Turns, raising=False)
    settings = dataclass(type("TurnsSettings", (EnvSettings,), {"adapter": "voltrl.Turns"}))
    run = fit(settings(num_envs=2), 1, policy={"recurrent": "gru"})
    steps = run.rollouts[0].groups[AGENTS].steps
    assert (run.score, steps["valid"].sum()) == (1, 32)
    assert steps["episode_start"][steps["valid"]].all()
