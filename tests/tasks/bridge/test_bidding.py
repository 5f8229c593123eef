import numpy as np
import pytest
import torch
from harness import fresh_policy, parity_failures, shared_file
from hypothesis import given, strategies as st
from tiny_bridge import DEAL, bid, write

from voltrl.collectors.rollouts import RolloutCollector
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator
from voltrl.settings import BridgeSettings, EvalSettings
from voltrl.tasks.bridge import observations, rules
from voltrl.tasks.bridge.commands import solve
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.tasks.bridge.notation import CALLS, DOUBLE, PASS, call_number
from voltrl.tasks.bridge.rules import contract_score, imps


def callers_view(steps, key="observation"):
    return steps["agents", key][steps["agents", "active_mask"]]


def board_imps(env, first, second):
    """Of each environment's next board, with these scripts as the two teams."""
    found, calls = np.full(env.num_envs, np.nan), []
    while np.isnan(found).any():
        ours, theirs = (env.scripted_actions(name)["agents"] for name in (first, second))
        action = torch.where(torch.arange(4) % 2 == 0, ours, theirs)
        calls += action[env.observe()["agents"]["active_mask"]].tolist()
        outcome = env.step_envs({"agents": action})
        first_ended = outcome["done"].numpy() & np.isnan(found)
        found = np.where(first_ended, outcome["metrics"]["imps"], found)
        env.reset_envs(outcome["done"])
    return found, calls


@pytest.mark.parametrize(
    ("contract", "vulnerable", "tricks", "score"),
    [
        *[("1C", 0, 7, 70), ("3NT", 0, 9, 400), ("3NT", 1, 10, 630), ("4S", 1, 10, 620)],
        *[("2HX", 0, 8, 470), ("2DX", 1, 9, 380), ("1NTXX", 1, 8, 1160), ("5C", 0, 11, 400)],
        *[("6H", 1, 12, 1430), ("7NT", 0, 13, 1520), ("7NTXX", 1, 13, 2980), ("4S", 1, 8, -200)],
        *[("4SX", 0, 7, -500), ("4SX", 0, 6, -800), ("4SX", 1, 7, -800), ("7NTXX", 1, 0, -7600)],
    ],
)
def test_scores_are_those_of_the_laws(contract, vulnerable, tricks, score):
    level, strain = rules.level_and_strain(call_number(contract.rstrip("X")))
    assert contract_score(level, strain, contract.count("X"), vulnerable, tricks) == score


def test_the_imp_scale():
    differences = [0, 10, 20, -40, 50, 420, 430, -3990, 4000, 15_200]
    assert [imps(each) for each in differences] == [0, 0, 1, -1, 2, 9, 10, -23, 24, 24]


@pytest.mark.slow
def test_it_repeats_openspiels_auctions(capsys):
    auctions = shared_file("bridge/auctions.jsonl")
    assert parity_failures(capsys, "bridge", auctions) == []
    changed = write(auctions.read_text().replace('"score_ns":-100', '"score_ns":-50', 1), "a.jsonl")
    (failure,) = parity_failures(capsys, "bridge", changed)
    assert "score_ns" in failure


@given(st.lists(st.integers(0, 2), max_size=330))
def test_the_mask_allows_exactly_the_legal_calls(wishes):
    env, calls = BridgeEnv(BridgeSettings(duplicate=False), [0]), []
    for wish in wishes:
        view = env.observe()["agents"]
        (allowed,) = view["action_mask"][view["active_mask"]].numpy()
        made = [(turn, call) for turn, call in enumerate(calls) if call != PASS]
        turn, last = made[-1] if made else (0, PASS)
        theirs = (len(calls) - turn) % 2 == 1
        higher = range(max([2, *calls]) + 1, 38)
        assert allowed[:3].tolist() == [True, last > 2 and theirs, last == DOUBLE and theirs]
        assert np.flatnonzero(allowed[3:]).tolist() == [call - 3 for call in higher]
        options = np.flatnonzero(allowed)
        calls.append(int(options[min(wish, len(options) - 1)]))
        done = env.step_envs({"agents": torch.full((1, 4), calls[-1])})["done"]
        assert done == (len(calls) > 3 and not any(calls[-3:]))
        if done:
            break


def test_the_longest_auction_fits():
    calls = ["Pass"] * 3 + [f"{name} Pass Pass X Pass Pass XX Pass Pass" for name in CALLS[3:]]
    steps = bid(" ".join([*calls, "Pass"]), duplicate=False)
    assert steps["next", "done"].nonzero().tolist() == [[318]]


def test_an_illegal_call_is_refused():
    with pytest.raises(ValueError, match="illegal"):
        bid("1S 1H")


def test_a_single_table_pays_points():
    steps = bid("1C 1NT 2S Pass 4S Pass Pass Pass", duplicate=False)
    expected = torch.tensor([510, -510, 510, -510]) / 7600
    torch.testing.assert_close(steps["next", "agents", "reward"][-1], expected)
    assert not steps["next", "agents", "reward"][:-1].any()


def test_a_duplicate_board_changes_seats_clears_memory_and_pays_imps_at_the_end():
    steps = bid("Pass 7S Pass Pass Pass  Pass 4S Pass Pass Pass", dealer="W", vulnerable="NS")
    assert steps["agents", "active_mask"].int().argmax(1).tolist() == [3, 0, 1, 2, 3, 2, 3, 0, 1, 2]
    assert steps["agents", "reset_rnn"].all(1).nonzero().tolist() == [[0], [5]]
    assert torch.equal(*callers_view(steps)[[0, 5]])
    # 2,210 against 710.
    assert steps[-1]["next", "metrics", "imps"] == 17
    assert steps["next", "agents", "reward"].sum(0).tolist() == pytest.approx(
        [17 / 24, -17 / 24] * 2
    )


@pytest.mark.parametrize(
    ("observation", "history"),
    [
        ("canonical", [4 + 2, 8 + 12 + 3, 8 + 12 + 4 + 2, 8 + 12 + 8 + 1]),
        (
            "detailed",
            [6, 32 + 3, 32 + 4, 32 + 4 + 1, 32 + 8 + 2, 32 + 12 + 3, 32 + 12, 32 + 16 + 1],
        ),
    ],
)
def test_observations_by_hand(observation, history):
    steps = bid(
        "Pass 1D Pass Pass X Pass Pass XX Pass Pass Pass", observation=observation, vulnerable="EW"
    )
    # South, before its third call.
    seen = callers_view(steps)[10].nonzero()[:, 0].tolist()
    public = {"canonical": 428, "detailed": 848}[observation]
    later = [32 + 20 + 2, 32 + 20 + 3] if observation == "detailed" else []
    assert seen == sorted([0, 3, *history, *later, *range(public + 1, public + 52, 4)])


def test_the_compact_observation_by_hand():
    deal = "N:.KQ832.QJ62.AQ64 J985432.AJ5.74.K AKQ.64.AT953.J73 T76.T97.K8.T9852"
    steps = bid("1H 1S Pass Pass 2D X Pass", deal, observation="compact", vulnerable="EW")
    # South, who counts West as 1, North as 2 and East as 3.
    seen = callers_view(steps)[6].numpy().view(observations.COMPACT_VIEW)[0]
    ones = {name: np.argwhere(seen[name] == 1).squeeze().tolist() for name in seen.dtype.names}
    expected = {
        "vulnerable": 1,
        "bids_in_strain": [[2, 1], [2, 2], [3, 3]],
        "latest_strain": [[2, 1], [3, 3]],
        "latest_level_steps": [[2, 0], [2, 1], [3, 0]],
        "passed_first": [0, 1],
        "just_passed": [0, 1],
        "has_doubled": 3,
        "just_doubled": 3,
        "contract_strain": 1,
        "contract_level_steps": [0, 1],
        "contract_bidder": 2,
        "contract_doubled": 0,
        "top_honours": [[1, 2], [3, 0], [3, 1], [3, 2]],
        "is_longest": 1,
        "points_steps": [0, 1, 2],
    }
    assert {name: ones[name] for name in expected} == expected
    assert seen["length_steps"].sum(1).tolist() == [2, 4, 1, 2]
    assert seen["length"] * 1.4 + 3.25 == pytest.approx([3, 5, 2, 3])
    assert seen["suit_points"] * 2.5 + 2.5 == pytest.approx([1, 4, 0, 9])
    assert seen["points"] * 3 + 10 == pytest.approx(14)
    assert seen["length_in_latest_strain"].tolist() == [0, 0, *seen["length"][[1, 3]]]
    assert seen["length_in_contract"] == seen["length"][1]


@pytest.mark.parametrize("observation", ["canonical", "detailed", "compact"])
def test_hidden_cards_reach_the_critic_and_never_the_actor(observation):
    north, east, south, west = DEAL[2:].split()
    env = BridgeSettings(observation=observation)
    settings = {"public_hidden": [16], "recurrent": "lstm", "critic": "central"}
    network = fresh_policy(env, **settings).groups[0]
    torch.nn.init.normal_(network.value_head.linear.weight)

    def norths_outputs(deal):
        steps = bid("1C 1D 1H 1S 2C", deal, observation=observation)[[0, 4]]
        seen = {
            "observation": callers_view(steps),
            "state": steps["state"],
            "agent": torch.zeros(2).long(),
        }
        first = [torch.tensor([True]), torch.tensor([False])]
        memory = torch.zeros(1, network.memory_size)
        distribution, memory, value, _ = network(network.prepare(seen), None, memory, first)
        return distribution.log_probs, value, memory[:, :128]

    ours, value, memory = norths_outputs(DEAL)
    same, other_value, _ = norths_outputs(f"N:{north} {west} {east} {south}")
    different, _, same_memory = norths_outputs(f"N:{east} {north} {south} {west}")
    assert torch.equal(ours, same)
    assert not torch.equal(value, other_value)
    assert not torch.equal(ours, different)
    # The actor's memory holds only what is public.
    assert torch.equal(memory, same_memory)


@pytest.mark.slow
def test_the_symmetries_keep_each_table_true():
    boards = BridgeEnv(BridgeSettings(), range(3)).boards
    assert np.array_equal(solve(boards["owners"]), boards["tricks"])


def test_evaluation_plays_each_board_once_and_reports_on_others_than_it_chooses_by():
    def boards(purpose, count=100):
        env = BridgeEnv(BridgeSettings().for_eval(), env_seeds(3, purpose, 0, count))
        seen = set()
        for _ in range(10):
            seen |= {owners.tobytes() for owners in env.boards["owners"]}
            env.reset_envs(torch.ones(count, dtype=torch.bool))
        return seen

    choosing, reporting = boards(Purpose.VALIDATION), boards(Purpose.TEST)
    assert len(choosing) == len(reporting) == 1000
    assert not choosing & reporting


@pytest.mark.slow
def test_every_evaluation_plays_the_same_boards_however_it_is_shared_out():
    env = BridgeSettings(other_rivals=[])
    policy = fresh_policy(env, initial_logits=[[0, 99], [1, 0]])

    def results(evaluator, episodes):
        return sorted(evaluator.play(policy, episodes)["imps"].tolist())

    whole = Evaluator(env, range(10), EvalSettings())
    halves = [Evaluator(env, range(n, n + 5), EvalSettings(), 10, n) for n in (0, 5)]
    shared_out = sorted(result for half in halves for result in results(half, 40))
    assert results(whole, 40) == results(whole, 40) == shared_out


@pytest.mark.slow
def test_the_natural_bidder_beats_silence_and_competes_and_doubles():
    env = BridgeEnv(BridgeSettings(dealer="random"), range(4000))
    assert board_imps(env, "rules", "pass")[0].mean() > 3.15 + 0.3
    env.reset_envs(torch.ones(4000, dtype=torch.bool))
    found, calls = board_imps(env, "rules", "rules")
    assert not found.any()
    assert calls.count(DOUBLE) > 50


def test_against_a_rival_the_learner_is_paid_its_own_teams_imps():
    env = BridgeSettings(opponents=["rules"])
    policy = fresh_policy(env, initial_logits=[[0, 99], [1, 0]])
    episodes = RolloutCollector(env, range(200), 40, policy).collect(0).episodes
    torch.testing.assert_close(episodes["return"] * 24, episodes["imps"], atol=1e-5, rtol=0)
    assert episodes["imps"].mean() < -3


def test_the_critic_is_told_what_each_contract_would_score():
    # North has the spades and East the hearts, so par is 7S by North, for 1510.
    steps = bid("1NT Pass Pass Pass 4S Pass", state="tricks")
    seen = steps["state"].numpy().view(observations.TRICKS_VIEW)[:, 0]
    east, second = seen[1], seen[5]
    # 1NT takes no trick: East gains 350, or 1700 if doubled, beside a par of -1510.
    assert (east["second_table"], east["par"]) == (0, 0)
    assert 6 * np.hstack([east["if_all_pass"], east["if_doubled"]]) == pytest.approx([18, 22])
    assert 3 * east["tricks"][0] + 6.5 == pytest.approx([13, 0, 13, 0, 0])
    assert 1.5 * east["lengths"][:2] + 3.25 == pytest.approx(13 * np.eye(4)[[2, 1]], abs=1e-4)
    # Now the other team has East's cards. It stands to lose 510, where East gained 350 before.
    assert (second["second_table"], 6 * second["if_all_pass"]) == (1, pytest.approx(-13))
    assert 6 * second["best_in_strain"][:, [2, 3]].diagonal() == pytest.approx([15, -18])
    # Whatever it bids, 7S follows.
    assert 6 * second["par_from_here"] == pytest.approx(-18)
