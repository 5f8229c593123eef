"""Run folders that were copied, handed over or partly deleted. Nothing is lost, and nothing run."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from harness import TRAIN_PY, evaluate, python, refusal, summary, train
from tiny_rice import TREATY

import voltrl
from voltrl.cli import main
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import SetupError

SMALL = ("algo=ppo", "env=cartpole", "env.num_envs=2", "rollout.steps=16", "eval.episodes=2")
SMALL += ("checkpoint.keep_best=1", "registry.name=pole")
LAST = "checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("original"))
        train(*SMALL, "total_steps=64")
        return Path.cwd()


@pytest.fixture
def run(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)
    yield Path("run")
    for name in [n for n in sys.modules if n.partition(".")[0] in ("run", "note", "box", "my-run")]:
        del sys.modules[name]


def plant(file):
    """A module that leaves a mark beside the test's folder when it is run."""
    Path(file).write_text(f"open({str(Path('ran').absolute())!r}, 'w')\ndef make(): pass\n")


def store_env(file, kind="Gym", **arguments):
    checkpoint = read_checkpoint(file)
    checkpoint["voltrl"]["env"] |= {
        "class_path": f"voltrl.settings.{kind}Settings",
        "init_args": arguments,
    }
    torch.save(checkpoint, file)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "record", "export", "rice report", "bridge show"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("Gym", "run.note:CartPole-v1"), ("Gym", "run.note:make"), ("PettingZoo", "run.note")],
)
def test_a_stored_id_imports_nothing_from_the_run(run, command, kind, name, capsys):
    plant("run/note.py")
    store_env(run / LAST, kind, id=name)
    assert "--trust" in refusal(capsys, *command.split(), run)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("place", "module", "name", "here", "given"),
    [
        ("run", "run/note.py", "run.note", ".", f"run/{LAST}"),
        ("run", "run/__init__.py", "run", ".", "run"),
        ("run", "run/note.py", "note", "run", "."),
        ("run", "run/checkpoints/note.py", "note", "run/checkpoints", "last.ckpt"),
        ("my-run", "my-run/note.py", "my-run.note", ".", "my-run"),
        ("box/seed0", "box/note.py", "box.note", ".", "box/seed0"),
    ],
)
def test_wherever_it_lies_in_what_was_received(
    run, place, module, name, here, given, capsys, monkeypatch
):
    store_env(run / LAST, id=f"{name}:CartPole-v1")
    shutil.move(run, "moving")
    Path(place).parent.mkdir(exist_ok=True)
    shutil.move("moving", place)
    plant(module)
    mark = Path("ran").absolute()
    monkeypatch.chdir(here)
    assert "--trust" in refusal(capsys, "eval", given)
    assert not mark.exists()
    assert evaluate(capsys, given, "--episodes", 1, "--trust")["length"] > 0
    assert mark.exists()


@pytest.mark.slow
def test_a_registry_a_link_and_a_config_are_no_way_round(run, capsys):
    shutil.move("model_registry", "box")
    plant("box/note.py")
    plant("run/note.py")
    store_env("box/pole/1/model.ckpt", id="box.note:CartPole-v1")
    store_env(run / LAST, id="run.note:CartPole-v1")
    Path("link").symlink_to(run)
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("CartPole-v1", "run.note:CartPole-v1"))
    fit = ("fit", "--config", config, "--run_dir", "again")
    for command in (("eval", "box/pole@1"), ("eval", "link"), fit):
        assert "--trust" in refusal(capsys, *command)
    assert not Path("ran").exists()
    main([*map(str, fit), "--trust"])
    assert Path("ran").exists()


def put(path, value):
    def change(config):
        *parents, name = path.split("/")
        for parent in parents:
            config = config[parent]
        config[name] = value(config[name]) if callable(value) else value

    return change


def in_a_file(section):
    Path("run/more.yaml").write_text(yaml.safe_dump(with_wrapper(section)))
    return "more.yaml"


def with_wrapper(data):
    data["init_args"]["env"]["init_args"]["wrappers"] = ["run.note.X"]
    return data


def hidden_by_a_later_key(config):
    config["trainer"]["callbacks"] = ["run.note.X"]
    config["model"]["init_args"]["trainer"] = {"callbacks": None}
    config["model"] = config.pop("model")


ENV, CALLBACK = "data/init_args/env/init_args", {"class_path": "run.note.X"}
RUN_PATH = {"id": "runpy:run_path", "kwargs": {"path_name": "run/note.py"}}
WAYS = {
    "second file": put("data", in_a_file),
    "JSON text": put("data", lambda data: json.dumps(with_wrapper(data))),
    "JSON text within": put("trainer/profiler", json.dumps(CALLBACK)),
    "more arguments": put("data/init_args/env/dict_kwargs", {"wrappers": ["run.note.X"]}),
    "config": put("config", "more.yaml"),
    "trust": put("trust", True),
    "argument": put(ENV, lambda env: env | RUN_PATH),
    "through voltrl": put(f"{ENV}/wrappers", ["voltrl.cli.train:subprocess.call"]),
    "dotted key": put("trainer.callbacks", [CALLBACK]),
    "appended": put("trainer/callbacks+", [CALLBACK]),
    "hidden": hidden_by_a_later_key,
    "short name": put("trainer/callbacks", ["LambdaCallback"]),
    "class": put("model/class_path", "run.note.X"),
    "extension": put("model/init_args/algo/extensions", ["run"]),
    "encoder": put("model/init_args/policy/encoder", "run.note:X"),
    "collector": put("data/init_args/collector", "note"),
    "Ray": put("data/init_args/worker/ray_address", "127.0.0.1:1"),
    "upload": put("logger/online", True),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_runs_config_names_no_code_in_any_form(run, way, capsys):
    plant("run/note.py")
    config = yaml.safe_load((run / "config.yaml").read_text())
    WAYS[way](config)
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    for command in (("fit", "--config=run/config.yaml", "--run_dir=mine"), ("resume", run)):
        assert "--trust" in refusal(capsys, *command)
    with pytest.raises(SetupError, match=r"trust|other settings"):
        voltrl.train("cartpole", run_dir=run, resume=True)
    assert not Path("ran").exists()


def test_a_config_is_checked_however_it_is_named_and_whatever_lies_beside_it(
    run, capsys, monkeypatch
):
    config = yaml.safe_load((run / "config.yaml").read_text())
    with_wrapper(config["data"])
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "summary.json").unlink()
    (run / "defaults.json").unlink()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for words in (["--config=~/run/config.yaml"], ["-crun/config.yaml"], ["-c", "run/config.yaml"]):
        assert "--trust" in refusal(capsys, "fit", *words)


def test_no_other_option_reads_settings_from_a_run(run, capsys):
    Path("run/data.yaml").write_text("class_path: run.note.X")
    assert "--trust" in refusal(capsys, "fit", "--data", "run/data.yaml")
    assert "--trust" in refusal(capsys, "train", "--config-dir", "run")


LAUGHS = "a0: &a0 [x,x,x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("config.yaml", LAUGHS, "counting what its aliases repeat"),
        ("config.yaml", "a: &a [*a]", "counting what its aliases repeat"),
        ("config.yaml", "a: " + "[" * 100_000, "nest"),
        ("summary.json", "[" * 100_000, "nested more than 50 deep"),
        ("defaults.json", '{"a":' * 60 + "1" + "}" * 60, "nested more than 50 deep"),
        ("config.yaml", "", "config.yaml"),
    ],
    ids=["aliases", "circle", "deep YAML", "deep JSON", "fairly deep", "empty"],
)
def test_a_deep_or_aliased_record_is_refused(run, name, text, said, capsys):
    (run / name).write_text(text)
    commands = [("resume", run), ("fit", "--config", run / "config.yaml"), ("report", run)]
    for command in commands:
        assert said in refusal(capsys, *command)


def test_the_users_own_module_needs_no_trust(run, capsys):
    plant("note.py")
    store_env(run / LAST, id="note:CartPole-v1")
    shutil.copy(run / LAST, "lone.ckpt")
    # A folder of runs that has a module's name does not hide that module.
    Path("note").mkdir()
    shutil.copytree(run, "note/seed0")
    for given in (run, "lone.ckpt", "note/seed0"):
        assert evaluate(capsys, given, "--episodes", 1)["length"] > 0


@pytest.mark.slow
def test_inside_a_received_folder_the_libraries_find_no_optional_package(run, monkeypatch):
    (run / "hydra_plugins").mkdir()
    for name in ("hydra_plugins/note", "cupy", "pynvml", "ruamel", "pydantic", "transformers"):
        plant(run / f"{name}.py")
    mark = Path("ran").absolute()
    monkeypatch.chdir(run)
    python(TRAIN_PY, *SMALL, "run_dir=.", "total_steps=96", "workers=1")
    assert summary(Path())["env_steps"] == 96
    assert not mark.exists()


@pytest.mark.slow
def test_finishing_a_received_run_trusts_only_what_the_command_names(capsys):
    Path("treaty.py").write_text(TREATY)
    settings = ("algo=a2c", "env=rice", "env.num_regions=2", "env.protocol=treaty.py:Treaty")
    settings += ("env.num_envs=2", "rollout.steps=2", "total_steps=4")
    run = train(*settings)
    (run / "submission.zip").unlink()
    plant("run/note.py")
    checkpoint = read_checkpoint(run)
    checkpoint["voltrl"]["env"]["init_args"]["protocol"] = "run/note.py:X"
    torch.save(checkpoint, run / LAST)
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "interrupted"}))
    train(*settings)
    assert "pass --trust" in capsys.readouterr().out
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("gone", [LAST, "checkpoints/*", "config.yaml"])
def test_a_run_that_has_lost_files_is_not_overwritten(run, gone, capsys):
    for file in run.glob(gone):
        file.unlink()
    before, command = contents(run), ("train", "run_dir=run", *SMALL)
    other = refusal(capsys, *command, "env.id=Acrobot-v1", "total_steps=96")
    longer = refusal(capsys, *command, "total_steps=96")
    if gone == "config.yaml":
        assert "not a run's folder" in refusal(capsys, "resume", run)
        assert other.count("not the config.yaml") == longer.count("not the config.yaml") == 1
    else:
        assert "holds a run with other settings" in other
        assert "Copy another of its checkpoints" in longer
        train(*SMALL, "total_steps=64")
        assert "is finished" in capsys.readouterr().out
    assert contents(run) == before


@pytest.mark.slow
def test_a_failure_before_anything_was_saved_leaves_the_folder_free():
    with pytest.raises(ZeroDivisionError):
        train("algo=ppo", "env=gym", "env.id=tiny_envs:Breaks-v0", "+env.kwargs.how=raise")
    assert summary(train(*SMALL, "total_steps=32"))["status"] == "finished"


def test_a_copy_goes_on_as_the_original_does_and_leaves_it_alone(run, original):
    before = contents(original)
    shutil.copytree(original / "run", "spare")
    train(*SMALL, "total_steps=128")
    assert contents(original) == before
    (first,) = Path("spare").glob("checkpoints/best-*")
    (kept,) = run.glob("checkpoints/best-*")
    scores = [summary(folder)["eval_score"] for folder in (Path("spare"), run)]
    assert (kept.name == first.name) == (scores[0] >= scores[1])
    assert read_checkpoint(kept)["voltrl"]["progress"]["eval_score"] == max(scores)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("last.ckpt", ("eval", "run")),
        ("last.ckpt", ("train", "run_dir=run", *SMALL)),
        ("summary.json", ("train", "run_dir=run", *SMALL)),
        ("config.yaml", ("report", "run")),
        ("config.yaml", ("fit", "--config", "run/config.yaml")),
        ("metrics.csv", ("report", "run")),
        ("metadata.json", ("registry", "show", "pole")),
        ("archive.zip", ("eval", "archive.zip")),
    ],
)
def test_a_file_that_may_not_be_read_is_not_called_damaged(run, name, command, capsys, monkeypatch):
    Path("archive.zip").touch()
    usual = Path.open

    # The administrator, who may be running these tests, can read a file whatever its mode.
    def guarded(path, *arguments, **options):
        if path.name == name:
            raise PermissionError(13, "Permission denied", str(path))
        return usual(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", guarded)
    said = refusal(capsys, *command)
    assert f"{name}: Permission denied. Check its permissions." in said
    assert "damaged" not in said


@pytest.mark.parametrize(
    ("when", "command"), [("step", "train"), ("reset", "train"), ("step", "check")]
)
def test_an_environment_that_exits_is_a_failure(when, command):
    settings = ("env=gym", "env.id=tiny_envs:Quits-v0", f"env.kwargs.when={when}")
    with pytest.raises(SystemExit, match=r"tiny_envs\.py, line \d+, called exit\(0\)"):
        main([command, *settings, *("algo=ppo", "run_dir=run") * (command == "train")])


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("old_api", "gave 4 values"), ("no_info", "None as its info"), ("rewards", "shape (2,)")],
)
def test_a_step_that_breaks_gymnasiums_rules_is_explained(fault, advice, capsys):
    settings = ("env=gym", "env.id=tiny_envs:Lawless-v0", f"env.kwargs.fault={fault}")
    assert advice in refusal(capsys, "train", "algo=ppo", *settings)


@pytest.mark.parametrize("word", ["algo.lr=0.001", "--config-dir=..", "env.id=CartPole-v1"])
def test_no_word_but_trust_opens_a_received_folder_to_imports(run, word, monkeypatch):
    for name in ("0", "CartPole"):
        plant(run / f"{name}.py")
    monkeypatch.chdir(run)
    monkeypatch.setattr("voltrl.cli.subcommand", lambda _: lambda _: None)
    with suppress(SystemExit):
        main(["train", word])
    assert str(Path.cwd()) not in sys.path
    main(["train", word, "--trust"])
    assert str(Path.cwd()) in sys.path
