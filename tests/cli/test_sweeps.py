from pathlib import Path

import pytest
import wandb
import yaml
from harness import logged, sampled
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from voltrl import Budget
from voltrl.cli import main
from voltrl.cli.train import compose_or_sweep
from voltrl.plugins import CONFIGS
from voltrl.runs.building import completed
from voltrl.utils.flat import flatten

SWEEPS = sorted(file.name for file in CONFIGS.glob("sweep/*.yaml"))
BRIEF = ("run_dir=run", "total_steps=1", "workers=0", "rollout.steps=2", "env.num_envs=2")
BRIEF += ("eval.episodes=1", "eval.max_episode_steps=40", "eval.at_start=false")


@pytest.mark.parametrize("name", SWEEPS)
def test_every_value_that_a_sweep_may_choose_is_a_valid_setting(name):
    sweep = yaml.safe_load((CONFIGS / "sweep" / name).read_text())
    fixed = [word for word in sweep["command"] if "=" in word]
    for end in (0, -1):
        chosen = {
            key: each.get("values", [each.get("min"), each.get("max")])[end]
            for key, each in sweep["parameters"].items()
        }
        assigned = {key: {"value": value} for key, value in chosen.items()}
        words = create_sweep_command_args({"args": assigned})["args_no_hyphens"]
        config = completed(compose_or_sweep([*fixed, *words])[0]).config
        assert flatten(config).items() >= chosen.items()


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled([(x,) for x in SWEEPS], [("sac.yaml",), ("es.yaml",)]))
def test_the_command_that_an_agent_builds_logs_the_sweeps_metric(name, monkeypatch):
    sweep = yaml.safe_load((CONFIGS / "sweep" / name).read_text())
    lowest = {k: v.get("values", [v.get("min")])[0] for k, v in sweep["parameters"].items()}
    assigned = {key: {"value": value} for key, value in lowest.items()}
    words = create_sweep_command_args({"args": assigned})["args_no_hyphens"]
    *launcher, rest = create_sweep_command(sweep["command"])
    assert launcher[:4] == ["${env}", "${interpreter}", "-m", "${program}"]
    assert (sweep["program"], rest) == ("voltrl", "${args_no_hyphens}")

    # As an agent hands a run over.
    Path("assigned.yaml").write_text(yaml.safe_dump(assigned))
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(Path("assigned.yaml").absolute()))
    seen = []
    monkeypatch.setattr(Budget, "on_train_end", lambda *_: seen.append(wandb.run.settings))
    try:
        main([*launcher[4:], *words, *BRIEF])
    finally:
        wandb.teardown()
    assert [(x.run_id, x.sweep_id, x.mode) for x in seen] == [("given", "sweep", "offline")]
    assert flatten(yaml.safe_load(Path("run/config.yaml").read_text())).items() >= lowest.items()
    assert len(logged(Path("run"), sweep["metric"]["name"])) == 1
    (record,) = Path("run/wandb").glob("offline-run-*/run-given.wandb")
    assert sweep["metric"]["name"].encode() in record.read_bytes()
