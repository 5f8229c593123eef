import pytest
import torch
from harness import fresh_policy, tiny
from hypothesis import given, strategies as st

from voltrl.algorithms.es.archive import Archive
from voltrl.algorithms.es.collector import EpisodeResult, states_of_random_play
from voltrl.algorithms.es.data import ResultQueue
from voltrl.algorithms.es.search import DSGD, Omega
from voltrl.settings import ESSettings


def test_a_dsgd_step_has_its_set_length():
    weights = [torch.zeros(3, requires_grad=True), torch.zeros(1, requires_grad=True)]
    weights[0].grad, weights[1].grad = torch.tensor([30.0, 0, 0]), torch.tensor([-40.0])
    DSGD(weights, lr=0.5).step()
    assert torch.cat(weights).tolist() == pytest.approx([-0.6, 0, 0, 0.8])


@pytest.mark.parametrize(("stalled", "better"), [(100, 105), (-100, -95)])
def test_omega_rises_on_a_plateau_and_falls_with_progress(stalled, better):
    omega = Omega(0, 1, 0)
    for _ in range(30):
        omega.adapt(stalled)
    assert omega.step_factor == pytest.approx(0.23 + 0.77 * 0.4)
    omega.adapt(better)
    assert omega.value == pytest.approx(0.36)
    for _ in range(99):
        omega.adapt(stalled)
    assert omega.value == 1


def test_omega_follows_its_settings():
    constants = {"omega_window": 2, "omega_improvement": 1.2, "omega_rise": 0.4, "omega_fall": 0.1}
    omega, values = Omega(0, 1, 0, algo=ESSettings(shortest_step=0.5, **constants)), []
    for running_return in (10, 14, 22, 30):
        omega.adapt(running_return)
        values.append(omega.value)
    assert values == pytest.approx([0.4, 0.8, 0.7, 1])
    assert Omega(0, 1, 0.5, algo=omega.algo).step_factor == 0.75


def archive_of(limit, means):
    """Of policies that differ only in the mean of their first action."""
    policy = fresh_policy(tiny("Slope"), hidden=[], critic="shared")
    archive = Archive(
        policy, ESSettings(archive_size=limit), states_of_random_play(tiny("Slope"), [0], 2)
    )
    for mean in means:
        archive.offer(with_mean(mean))
    return archive


def with_mean(mean):
    return torch.tensor([0, 0, 0, 0, 0, 0, float(mean), 0, 0])


def test_a_newcomer_replaces_the_more_crowded_of_the_closest_two():
    archive = archive_of(3, [0, 1, 5, 5.5, 9])
    assert [float(vector[6]) for vector in archive.vectors] == [0, 5, 9]
    assert archive.novelty(with_mean(2)[None]) == pytest.approx(4)
    assert archive_of(3, [0]).novelty(with_mean(2)[None]) == 0


@given(st.integers(2, 4), st.lists(st.integers(-3, 3), max_size=8))
def test_the_archive_stays_within_its_limit(limit, means):
    assert len(archive_of(limit, means).vectors) == min(limit, len(means))


def test_a_batch_waits_for_an_episode_that_began_earlier():
    def result(began, sign=1, version=5):
        return EpisodeResult((began, 0), 0, sign, version, 0, 1, 0)

    queue = ResultQueue()
    queue.add([result(3), result(4), result(2, sign=0), result(0, version=2)], horizon=(1, 0))
    assert queue.take(2, oldest_version=3, mirrored=False) is None
    queue.add([result(1, version=3)], horizon=(9, 0))
    assert queue.take(2, 3, False) == ([result(1, version=3), result(3)], [result(2, sign=0)], 1)
    assert queue.take(2, 3, False) is None


def test_a_probe_whose_twin_was_lost_is_dropped():
    orphan, *twins = (
        EpisodeResult((seed, 0), seed, sign, 0, 0, 1, 0) for seed, sign in [(1, 1), (2, -1), (2, 1)]
    )
    queue = ResultQueue()
    queue.add([orphan, *twins], horizon=(9, 0))
    assert queue.take(2, 0, mirrored=True) == (twins, [], 1)
