import re
import time

import pytest
from harness import refusal

from voltrl.cli import main


def check(capsys, *settings):
    try:
        main(["check", *settings, "--steps", "300"])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [["env=cartpole"], ["env=gym", "env.id=Pendulum-v1"], ["env=gym", "env.id=tiny_envs:Flawed"]],
)
def test_a_sound_environment_passes_with_a_suggestion(env, capsys):
    status, said = check(capsys, *env)
    assert (status, said.endswith("Nothing is amiss.")) == (0, True)
    assert re.search(r"steps a second on one core\. Try workers=\d+ env\.num_envs=\d+", said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("NoSeed", "Write it as reset(self, seed=None, options=None)"),
        ("NoInfo", "reset must give two values"),
        ("FourValues", "step gave 4 values"),
        ("NoReward", "a reward and two flags of None"),
        ("NoSpace", "needs an action_space"),
        ("OffByOne", "had the value 2, outside its space Discrete(2)"),
        ("WrongKey", "has ['bits'], and its space has 'bit'"),
        ("Growing", "arrays of shape (2,)"),
        ("Blind", "gave None in place of an observation"),
    ],
)
def test_check_and_train_both_explain_a_broken_rule(name, said, capsys):
    env = ("env=gym", f"env.id=tiny_users:{name}")
    assert said in refusal(capsys, "train", "algo=ppo", *env)
    with pytest.raises(SystemExit) as stop:
        main(["check", *env])
    assert stop.value.code in (1, 2)
    assert said in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("Raising", 1, "It raised RuntimeError: the simulator lost its link, in answer at"),
        ("Sharing", 1, "Problem: A copy's episodes changed when another copy was stepped"),
        ("OneBuffer", 0, "Nothing is amiss"),
        ("OnlyOne", 0, "Warning: A second copy cannot be made, so only one was checked"),
        ("WithState", 0, "Nothing is amiss"),
    ],
)
def test_copies_and_exceptions(name, status, said, capsys):
    found = check(capsys, "env=gym", f"env.id=tiny_users:{name}")
    assert (found[0], said in found[1]) == (status, True), found


def test_a_step_that_hangs_is_reported(capsys, monkeypatch):
    monkeypatch.setattr("voltrl.evaluation.checking._SECONDS_TO_COMPILE", 0)
    monkeypatch.setattr("tiny_users.Raising.answer", lambda *_: time.sleep(60))
    status, said = check(capsys, "env=gym", "env.id=tiny_users:Raising", "--seconds", "0.3")
    assert (status, "a step took over 0.3 seconds" in said) == (1, True)
