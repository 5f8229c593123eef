import re

import pytest

from voltrl.cli import main

pytestmark = pytest.mark.slow


def check(capsys, *settings):
    try:
        main(["check", *settings, "--steps", "300"])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("stray", 1, "Problem: The observation had the value 7, outside its space"),
        ("rounded", 1, "uint8 cannot hold"),
        ("void", 1, "NaN or infinity in its reward"),
        ("mask", 1, "action mask that allows nothing"),
        ("unseeded", 1, "it ignores its seed"),
        ("same", 0, "Warning: Other seeds gave the same episodes"),
        ("unseeded_later", 1, "it ignores its seed"),
        ("same_later", 0, "Warning: Other seeds gave the same episodes"),
        ("transposed", 1, "arrays of shape (3, 2)"),
        ("limit", 0, "terminated after exactly 12 steps"),
        ("rich", 0, "reward reached 1e+05"),
        ("endless", 0, "No episode ended"),
        ("unpaid", 0, "Every reward was 0"),
    ],
)
def test_each_fault_is_named_and_no_other(fault, status, said, capsys):
    found = check(capsys, "env=gym", "env.id=tiny_envs:Flawed", f"env.kwargs.fault={fault}")
    assert found[0] == status
    assert said in found[1]
    assert len(re.findall("Problem:|Warning:", found[1])) == 1


@pytest.mark.parametrize(
    "env",
    [["env=cartpole"], ["env=gym", "env.id=Pendulum-v1"], ["env=gym", "env.id=tiny_envs:Flawed"]],
)
def test_a_sound_environment_passes_with_a_suggestion(env, capsys):
    status, said = check(capsys, *env)
    assert (status, said.endswith("Nothing is amiss.")) == (0, True)
    assert re.search(r"steps a second on one core\. Try workers=\d+ env\.num_envs=\d+", said)
