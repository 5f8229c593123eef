"""Settings as people type and save them."""

import json
from pathlib import Path

import pytest
import yaml
from harness import QUICK, evaluate, python, refusal, summary, train
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies as st

from voltrl.cli import main
from voltrl.cli.fit import parse
from voltrl.cli.train import compose_or_sweep
from voltrl.cli.typed import as_override
from voltrl.runs.building import completed
from voltrl.utils.flat import flatten

SMALL = ("algo=ppo", "env=cartpole", "env.num_envs=2", "rollout.steps=16", "eval.episodes=1")
OWN = "# @package _global_\n# réglages\ndefaults:\n  - /schema/A2CSettings@algo\n  - _self_\n"
OWN += "algo:\n  lr: 0.5\n"


def read(word):
    (override,) = OverridesParser.create().parse_overrides([as_override(word)])
    if override.is_sweep_override():
        return [getattr(value, "text", value) for value in override.sweep_iterator()]
    return override.value()


def test_a_run_takes_exponents_and_letters_of_any_language(capsys):
    train(*SMALL, "total_steps=6.4e1", "policy.hidden=[1e1]", "run_dir=Läufe/第一")
    assert summary(Path("Läufe/第一"))["env_steps"] == 64
    figures = evaluate(capsys, "Läufe/第一", "--episodes", "1e1", "env.max_episode_steps=2e0")
    assert (figures["episodes"], figures["length"]) == (10, 2)


def test_only_settings_that_count_are_made_whole():
    changes = ("total_steps=1e6", "algo.lr=1e0", "env.kwargs.size=1e3", "trainer.max_epochs=1e1")
    (command,) = compose_or_sweep([*SMALL, *changes, "trainer.limit_train_batches=1.0"])
    Path("config.json").write_text(json.dumps(command.config))
    more = ["--total_episodes", "2E3", "--trainer.limit_val_batches=1.0"]
    found = flatten(completed(parse(["--config", "config.json", *more])).config)
    wanted = {
        "total_steps": 1_000_000,
        "total_episodes": 2000,
        "trainer.max_epochs": 10,
        "algo.lr": 1.0,
        "env.kwargs.size": 1000.0,
        "trainer.limit_train_batches": 1.0,
        "trainer.limit_val_batches": 1.0,
    }
    assert repr({key: found[key] for key in wanted}) == repr(wanted)
    found = flatten(completed(command).config)
    del wanted["total_episodes"], wanted["trainer.limit_val_batches"]
    assert repr({key: found[key] for key in wanted}) == repr(wanted)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("run_dir=~/Läufe", "~/Läufe"),
        ("run_dir=Läufe/${seed}", "Läufe/${seed}"),
        ("run_dir=é,b", ["é", "b"]),
        ("env.opponents=[self,données/a]", ["self", "données/a"]),
        ("env.wrappers=[{path:m:Wü,size:4}]", [{"path": "m:Wü", "size": 4}]),
        ("seed=range(0,2)", [0, 1]),
    ],
)
def test_quoting_keeps_lists_dicts_and_sweeps(word, value):
    assert read(word) == value


@given(st.text(st.characters(categories=["L", "Nd"]) | st.sampled_from("/._-~"), max_size=9))
def test_any_letters_make_a_path(text):
    assert read(f"run_dir=ü{text}") == f"ü{text}"


@pytest.mark.parametrize("front_end", ["train", "fit"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (OWN.replace("  lr", "\tlr").encode(), ", line 7 has a tab"),
        (OWN.replace("0.5", "[0.5").encode(), ", line 8 is not valid YAML"),
        (OWN.encode("cp1252"), " is not UTF-8 text"),
        (OWN.encode("utf-16"), " is not UTF-8 text"),
        (OWN.replace("é", "e").encode("utf-16-le"), " is not UTF-8 text"),
    ],
    ids=["tab", "bracket", "cp1252", "utf-16", "utf-16 without a mark"],
)
def test_a_file_that_cannot_be_read_gets_one_line(front_end, content, cause, capsys):
    file = Path("conf/algo/own.yaml")
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    words = ("--config", file) if front_end == "fit" else ("--config-dir", "conf", "algo=own")
    (line,) = refusal(capsys, front_end, *words).splitlines()
    assert f"{file}{cause}" in line


def test_a_byte_order_mark_and_windows_line_ends_change_nothing():
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/own.yaml").write_text(OWN, "utf-8-sig", newline="\r\n")
    (command,) = compose_or_sweep(["--config-dir", "conf", "algo=own", "env=cartpole"])
    Path("config.yaml").write_text(yaml.safe_dump(command.config), "utf-8-sig", newline="\r\n")
    assert flatten(parse(["--config", "config.yaml"]).config)["algo.lr"] == 0.5


def test_a_setting_can_still_ask_for_a_sweep(monkeypatch):
    jobs = []
    monkeypatch.setattr(
        "voltrl.cli.train._train_in_new_process", lambda job, *_: jobs.append(job.config)
    )
    main(["train", "env=cartpole", "hydra.mode=MULTIRUN", "seed=1,2", "algo.lr=${algo.gamma}"])
    assert [(job["seed"], job["model"]["init_args"]["algo"]["lr"]) for job in jobs] == [
        (1, 0.995),
        (2, 0.995),
    ]


@pytest.mark.slow
def test_a_file_is_read_as_utf8_whatever_the_locale():
    config = train(*QUICK, "total_steps=1") / "config.yaml"
    Path("mine.yaml").write_text(config.read_text().replace("ppo-cartpole", "café"), "utf-8")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    python("-m", "voltrl", "fit", "--config=mine.yaml", "--run_dir=again", fresh=True, **plain)
    assert 'name: "caf\\xE9"' in Path("again/config.yaml").read_text()
