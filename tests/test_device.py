"""Training on a simulated device, which is as strict as CUDA and counts what crosses to it."""

from itertools import product

import pytest
from harness import TESTS, python, sampled

pytestmark = pytest.mark.slow

ALGOS = ("appo", "mappo", "a2c", "a2c_per", "sac", "dqn", "bc", "es")
A2C_ALGOS, OTHER_GRADIENT_ALGOS = "a2c a2c_per", "appo mappo sac dqn bc"
LAB = "algo=ppo algo.epochs=2 env.id=tiny_tensors:Lab policy.recurrent=lstm"
TORCHRL = "algo=ppo algo.epochs=2 env=torchrl env.id=tiny_tensors:Drift"


def passes(*words):
    assert python(TESTS / "on_device.py", *words).returncode == 0


# The tests of two ranks and of equal weights train each algorithm in its other two precisions.
@pytest.mark.parametrize(
    ("algos", "precision"),
    sampled(
        [
            *product([A2C_ALGOS, OTHER_GRADIENT_ALGOS], ["32-true", "bf16-mixed", "16-mixed"]),
            ("es", "32-true"),
        ],
        default=[(A2C_ALGOS, "bf16-mixed"), (OTHER_GRADIENT_ALGOS, "16-mixed"), ("es", "32-true")],
    ),
)
def test_it_trains_continues_on_either_device_evaluates_and_exports(algos, precision):
    passes("whole_life", precision, *algos.split())


@pytest.mark.exhaustive
def test_every_algorithm_trains_and_continues_on_two_ranks_and_pickles_no_device_tensor():
    passes("two_ranks")


@pytest.mark.parametrize(
    "commands",
    [ALGOS[::2], pytest.param((*ALGOS[1::2], LAB, TORCHRL), marks=pytest.mark.exhaustive)],
)
def test_no_observation_crosses_and_the_host_waits_once_a_step_and_five_times_an_update(commands):
    passes("few_reads_and_no_observation", *commands)


@pytest.mark.exhaustive
def test_rice_and_vmas_run_on_the_device():
    passes("simulators_of_several_agents")


@pytest.mark.exhaustive
def test_the_weights_are_a_cpu_runs_if_the_random_streams_are():
    cartpole = "algo=ppo algo.epochs=2 env.id=CartPole-v1 env.device=cpu"
    rice = "algo=mappo algo.epochs=2 env=rice env.num_regions=2"
    passes("same_weights", *ALGOS, LAB, TORCHRL, cartpole, rice)


def test_minibatches_are_drawn_on_the_device():
    passes("no_index_is_uploaded")


@pytest.mark.parametrize(
    ("accelerator", "more"),
    [
        ("sim", "precision=32-true"),
        pytest.param("sim", "precision=16-mixed", marks=pytest.mark.exhaustive),
        pytest.param("cpu", "devices=2", marks=pytest.mark.exhaustive),
    ],
)
def test_fused_steps_give_the_eager_weights(accelerator, more):
    passes("fused", accelerator, more)


@pytest.mark.exhaustive
def test_a_continued_run_ends_on_the_same_weights():
    passes("exact_resume")


def test_float16_skips_the_steps_that_overflow_without_making_the_host_wait():
    passes("skipped_steps")


def test_a_float16_run_of_the_first_release_continues():
    passes("unfused_adam")


def test_cpu_environments_cost_one_upload_and_one_download_for_each_batch_of_steps():
    passes("one_copy_each_way")


def test_an_environment_that_cannot_be_where_it_is_wanted_is_refused():
    passes("refusals")
