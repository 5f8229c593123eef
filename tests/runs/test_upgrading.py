"""The same command, after an upgrade that adds a setting and changes defaults."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from harness import TESTS, python, refusal, summary, train
from released.test_released import folders, same_command, unpack

from voltrl.cli import main
from voltrl.runs.folder import changes
from voltrl.utils.flat import flatten

EDITS = {
    "settings/algorithms.py": [("gamma: Fraction = 0.99", "gamma: Fraction = 0.5")],
    "algorithms/ppo/settings.py": [
        ("Int = 4\n", "Int = 4\n    kl_target: float = 0.0\n"),
        ("gamma: float = 0.995", "gamma: float = 0.5"),
    ],
    "settings/policy.py": [('"gelu"] = "tanh"', '"gelu"] = "relu"')],
    "settings/data.py": [("steps: PositiveInt = 128", "steps: PositiveInt = 8")],
    "runs/trainer.py": [('"log_every_n_steps": 1', '"log_every_n_steps": 2')],
    "configs/policy/lstm.yaml": [("recurrent: lstm", "recurrent: lstm\nlayer_norm: true")],
    "configs/tuned/a2c/gym/CartPole-v1.yaml": [
        ("total_steps: 100000", "total_steps: 7\nalgo: {lr: 0.02, clip: 0.1}"),
    ],
}
NEWLY_TUNED = "{total_steps: 7, algo: {lr: 0.002, kl_target: 0.25, clip: 0.1}}"
SMALL = ("algo=ppo", "env=cartpole", "env.num_envs=2", "rollout.steps=16", "eval.episodes=1")
ALL_OF_THEM = """
import json, sys
from voltrl.cli import main
for command in json.loads(sys.argv[1]):
    main(command)
"""


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Runs commands under a copy of voltrl with those edits."""
    home = tmp_path_factory.mktemp("upgrade")
    shutil.copytree(TESTS.parent / "src/voltrl", home / "voltrl")
    shutil.copytree(TESTS.parent / "configs", home / "voltrl/configs")
    for name, edits in EDITS.items():
        file = home / "voltrl" / name
        for old, new in edits:
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
    (home / "voltrl/configs/tuned/ppo/gym").mkdir(exist_ok=True)
    (home / "voltrl/configs/tuned/ppo/gym/CartPole-v1.yaml").write_text(NEWLY_TUNED)
    return lambda *commands: python("-c", ALL_OF_THEM, json.dumps(commands), PYTHONPATH=str(home))


def settings_in(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


def assert_kept(before, folder):
    now = settings_in(folder)
    assert {key for key in before if now.get(key) != before[key]} <= {"total_steps", "run_dir"}
    assert now.get("algo.kl_target", 0) == 0


@pytest.mark.slow
def test_the_first_releases_runs_go_on_with_the_settings_that_they_began_with(upgraded):
    facts = unpack("0.1.0")
    before = {folder: settings_in(folder) for folder in folders()}
    names = ("ppo", "appo", "a2c_per", "fit")
    said = upgraded(*(same_command(facts["runs"][name]) for name in names)).stdout
    assert folders() == list(before)
    for name in names:
        folder = Path(facts["runs"][name]["folder"])
        assert f"Continuing {folder}" in said
        assert summary(folder)["status"] == "finished"
        assert_kept(before[folder], folder)
        assert settings_in(folder)["algo.gamma"] != 0.5
    assert "algo.gamma=0.99" in said
    assert "algo.lr=0.002" not in said


@pytest.mark.slow
def test_resume_goes_on_with_the_stored_settings_too(upgraded):
    run = train(*SMALL, "policy=lstm", "total_steps=32")
    before = settings_in(run)
    command = ["train", *SMALL, "policy=lstm", "run_dir=run", "total_steps=96"]
    upgraded(["resume", "run", "total_steps=64"], command)
    assert summary(run)["env_steps"] == 96
    assert_kept(before, run)


def test_an_argument_of_none_is_another_run_than_one_that_is_left_out():
    assert changes({}, {"env.kwargs.final": None}, {}) == {"env.kwargs.final": ("unset", None)}
    assert changes({"env.kwargs.final": None}, {}, {}) == {"env.kwargs.final": (None, "unset")}
    assert changes({}, {"registry.name": None}, {}) == {}


@pytest.mark.slow
def test_todays_runs_do_too_and_new_ones_get_the_new_defaults(upgraded):
    commands = [
        ["train", *SMALL, "policy=lstm"],
        ["train", *SMALL, "policy=lstm", "algo.gamma=0.5"],
        ["train", *SMALL, "tuned=none"],
        ["train", *SMALL, "algo=a2c"],
        ["train", *SMALL],
    ]
    commands = [
        [*words, f"run_dir={name}"]
        for words, name in zip(commands, [*"abcd", "named"], strict=True)
    ]
    for command in commands:
        main([*command, "total_episodes=1"])
    before = {folder: settings_in(folder) for folder in folders()}
    assert len(before) == 5
    longer = [[*command, "total_episodes=8"] for command in commands]
    longer[-1] += ["logger=csv", "eval.episodes=2"]
    upgraded(*longer, ["train", *SMALL, "seed=1"])
    for folder, settings in before.items():
        assert summary(folder)["episodes"] >= 8
        raised = {"total_episodes": 8, "eval.episodes": 1 + (folder.name == "named")}
        assert_kept(settings | raised, folder)
        assert settings_in(folder)["total_steps"] == settings["total_steps"]
    (new,) = set(folders()) - set(before)
    assert (settings_in(new)["algo.gamma"], settings_in(new)["algo.kl_target"]) == (0.5, 0.25)

    with pytest.raises(AssertionError, match=r"algo.kl_target=0.5 \(it was 0.0\)"):
        upgraded([*longer[-1], "algo.kl_target=0.5"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "difference"),
    [
        (["algo.gamma=0.5"], [], "algo.gamma=0.995 (it was 0.5)"),
        (["algo=a2c_per"], ["algo=a2c_per", "tuned=none"], "(it was 0.003)"),
        (["policy=gru"], [], "policy.recurrent=none (it was gru)"),
        (["algo=es"], ["algo=openai_es"], "algo.synchronous=True (it was False)"),
    ],
)
def test_another_command_does_not_pass_for_an_upgrade(first, then, difference, capsys):
    train(*SMALL, *first, "workers=0", "total_steps=1")
    assert difference in refusal(capsys, "train", "run_dir=run", *SMALL, *then, "workers=0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.wrappers", ["note"]),
        ("env.wrappers", [{"path": "run.note.Wrapper"}]),
        ("policy.encoder", "run.note.Encoder"),
        ("trainer.callbacks", [{"class_path": "run.note.Callback"}]),
        ("env.id", "run.note:CartPole-v1"),
        ("logger.kind", "wandb"),
    ],
)
def test_a_folders_defaults_cannot_name_code_or_a_logger(key, value):
    run = train(*SMALL, "total_steps=32")
    for file in (run / "note.py", Path("note.py")):
        file.write_text("open('ran', 'w')")
    stored = json.loads((run / "defaults.json").read_text())
    stored["groups"]["env=cartpole"][key] = value
    (run / "defaults.json").write_text(json.dumps(stored))
    before = settings_in(run)
    train(*SMALL, "total_steps=64")
    assert_kept(before, run)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_report_does_not_part_runs_over_a_setting_that_came_later():
    for seed in (0, 1):
        train(*SMALL, "total_steps=32", f"seed={seed}", f"run_dir=runs/{seed}")
    config = yaml.safe_load(Path("runs/0/config.yaml").read_text())
    del config["model"]["init_args"]["algo"]["gamma"]
    Path("runs/0/config.yaml").write_text(yaml.safe_dump(config))
    main(["report", "runs"])
    with Path("report/table.csv").open(newline="") as file:
        assert [row["runs"] for row in csv.DictReader(file)] == ["2"]


@pytest.mark.slow
def test_a_value_that_was_typed_may_become_the_default(upgraded):
    folder = train(*SMALL, "tuned=none", "policy=mlp", "algo.gamma=0.5", "total_steps=32")
    upgraded(["train", *SMALL, "tuned=none", "policy=mlp", "total_steps=64", f"run_dir={folder}"])
    assert (summary(folder)["env_steps"], settings_in(folder)["algo.gamma"]) == (64, 0.5)
