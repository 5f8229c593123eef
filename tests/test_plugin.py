"""examples/plugin, installed as a user would install it."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import TESTS, logged, python, summary

import voltrl
from voltrl.policies.stored import read_checkpoint

EXAMPLE = TESTS.parent / "examples/plugin"
TASK = ("train", "algo=reinforce", "env=gridworld")
LOAD = "import voltrl; print(voltrl.load('run').predict([[0, 3], [3, 0], [6, 3], [3, 6]])[0])"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder, EXAMPLE]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def run(site, *words, **options):
    return python("-m", "voltrl", *words, PYTHONPATH=str(site), **options)


def offer(name, source):
    """Install a module with a `PLUGIN` in the folder `site`."""
    Path(f"site/{name}-1.dist-info").mkdir(parents=True)
    Path(f"site/{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    entry = f"[voltrl.plugins]\n{name} = {name}:PLUGIN\n"
    Path(f"site/{name}-1.dist-info/entry_points.txt").write_text(entry)
    if source:
        Path(f"site/{name}.py").write_text(source)
    return Path("site").absolute()


@pytest.mark.slow
def test_help_shows_its_choices_settings_and_command(site):
    assert "gridworld print a policy's move" in " ".join(run(site, "--help").stdout.split())
    shown = run(site, *TASK, "--help").stdout
    for line in ("algo=reinforce +REINFORCE: ", "env=gridworld +Walk", "env.size=7 +Cells along"):
        assert re.search(f"^{line}", shown, re.MULTILINE)
    assert "Did you mean env.size?" in run(site, *TASK, "env.sise=3", check=False).stderr
    assert "env.size=1 is out of range" in run(site, *TASK, "env.size=1", check=False).stderr


@pytest.mark.slow
def test_it_learns_with_workers_resumes_and_loads_without_trust(site):
    said = run(site, *TASK, "workers=2", "run_dir=run", "total_steps=20000").stdout
    assert "algo.lr=0.003" in said
    assert said.endswith("eval run\n")
    assert "Continuing run from 20,480 steps" in run(site, *TASK, "workers=2", "run_dir=run").stdout
    assert summary(Path("run"))["env_steps"] >= 100_000
    scores = json.loads(run(site, "eval", "run", "--json", "--episodes=200").stdout)
    # The middle is 3.43 steps away on average, and takes 2 steps from the middle itself.
    assert (scores["success"], scores["return_mean"]) == (1, pytest.approx(-3.47, abs=0.4))
    assert python("-c", LOAD, PYTHONPATH=str(site)).stdout == "[2 1 0 3]\n"
    assert run(site, "gridworld", "run").stdout.splitlines()[3] == "> > > * < < <"
    assert "agrees on 100.0%" in run(site, "export", "run").stdout
    assert "--trust" in run(TESTS, "eval", "run", check=False).stderr


@pytest.mark.slow
def test_it_continues_exactly_with_memory_and_an_extension(site):
    settings = (*TASK, "workers=0", "policy=gru", "algo.extensions=[voltrl.RND]")
    settings += ("eval.every_steps=1024",)
    for folder, budget in (("run", 1024), ("run", 2048), ("unbroken", 2048)):
        run(site, *settings, f"run_dir={folder}", f"total_steps={budget}")
    continued, unbroken = (read_checkpoint(each)["state_dict"] for each in ("run", "unbroken"))
    torch.testing.assert_close(continued, unbroken, rtol=0, atol=0)
    assert logged(Path("run"), "learn/rnd_reward")[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ("algo=reinforce", "env=cartpole", "strategy=ddp", "devices=2", "accelerator=cpu"),
        ("algo=es", "env=gridworld"),
    ],
)
def test_its_parts_go_with_voltrls_own(site, words):
    run(site, "train", *words, "workers=0", "run_dir=run", "total_steps=4000")
    assert logged(Path("run"), "updates")[-1][1] > 1


def test_it_is_short_and_uses_only_public_names():
    package = EXAMPLE / "src/voltrl_example"
    settings = (package / "settings.py").read_text().partition("class GridworldSettings")[0]
    assert len(((package / "reinforce.py").read_text() + settings).splitlines()) < 80
    public = {"voltrl": voltrl.__all__, "voltrl.settings": voltrl.settings.__all__}
    for node in (node for f in package.glob("*.py") for node in ast.walk(ast.parse(f.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "voltrl":
            assert {alias.name for alias in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)
            assert ast.unparse(node.value) != "voltrl" or node.attr in voltrl.__all__


@pytest.mark.slow
def test_a_built_in_algorithm_and_task_work_from_outside():
    for folder, name in (("algorithms/es", "my_es"), ("tasks/maze", "my_maze")):
        site = offer(name, None)
        shutil.copytree(TESTS.parent / "src/voltrl" / folder, site / name)
        for file in (site / name).glob("*.py"):
            text = file.read_text().replace(f"voltrl.{folder.replace('/', '.')}", name)
            text = text.replace('"voltrl.ES"', '"my_es.es.ES"')
            text = text.replace('"voltrl.PopulationD', '"my_es.data.PopulationD')
            file.write_text(re.sub(r'"(\w+)": (?=\w+Settings)', r'"my_\1": ', text))
    words = ("env.max_episode_steps=8", "algo.batch_size=4", "workers=1", "total_steps=2000")
    run(site, "train", "algo=my_es", "env=my_maze", *words, "run_dir=run")
    assert "my_es.es.ES" in Path("run/config.yaml").read_text()
    assert logged(Path("run"), "es/step_length")[-1][1] > 0
    assert json.loads(run(site, "eval", "run", "--json").stdout)["length"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent", "No module named 'absent'"),
        ("PLUGIN = 3", "it is not a voltrl.Plugin"),
        ("import voltrl\nPLUGIN = voltrl.Plugin(algos={'x': int})", "x is not a settings class"),
        ("from voltrl.tasks.maze import PLUGIN", "already has the name maze"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing(source, cause):
    done = run(offer("broken", source), "train", "--help")
    assert "algo=appo" in done.stdout
    assert "the plugin broken:PLUGIN is left out" in done.stderr
    assert cause in done.stderr
