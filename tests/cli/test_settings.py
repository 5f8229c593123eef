import re
from pathlib import Path

import pytest
import yaml
from harness import QUICK, TRAIN_PY, python, summary, train
from jsonargparse import set_parsing_settings
from lightning.pytorch.cli import LightningCLI

import voltrl
from voltrl import presets
from voltrl.cli import fit, main
from voltrl.cli.train import compose_or_sweep
from voltrl.plugins import CONFIGS
from voltrl.runs.building import build, completed
from voltrl.runs.keys import STABLE_BASELINES, known_keys
from voltrl.runs.resolver import resolve_call
from voltrl.settings import APPOSettings, EnvSettings, PolicySettings, SetupError
from voltrl.utils.flat import flatten


def composed(*arguments):
    (command,) = compose_or_sweep(list(arguments))
    return flatten(command.config)


def announced(*arguments):
    """The tuned settings that a run would print."""
    (command,) = compose_or_sweep(list(arguments))
    return command.tuned_in(flatten(command.config))


def tuned_file(name):
    return flatten(yaml.safe_load((CONFIGS / "tuned/ppo" / name).read_text()) | {"with_gpu": {}})


@pytest.fixture
def gpu_with(monkeypatch):
    def pretend(cores):
        monkeypatch.setattr("voltrl.runs.resolver.has_gpu", lambda: True)
        monkeypatch.setattr("voltrl.utils.machine.usable_cores", lambda: cores)

    return pretend


@pytest.mark.parametrize(
    ("cores", "more", "sizes"),
    [
        (2, [], (16, 128)),
        (12, [], (32, 256)),
        (16, [], (64, 512)),
        (16, ["devices=2"], (32, 256)),
        (16, ["devices=[0,3]"], (32, 256)),
        (16, ["accelerator=cpu"], (16, 128)),
        (16, ["env.num_envs=24"], (24, 512)),
        (16, ["tuned=none"], (8, 256)),
    ],
)
def test_pongs_sizes_follow_the_cores_that_a_gpu_has(gpu_with, cores, more, sizes):
    gpu_with(cores)
    found = composed("env=pong", *more)
    assert (found["env.num_envs"], found["algo.minibatch_size"]) == sizes


def test_on_a_gpu_any_environment_gets_larger_minibatches_and_one_there_more_copies(gpu_with):
    assert announced("env=cartpole", "env.device=learner") == {}
    gpu_with(4)
    assert announced("env=cartpole") == {"algo.minibatch_size": "auto"}
    assert announced("env=cartpole", "env.device=learner", "algo.minibatch_size=64") == {
        "total_steps": 10_000_000,
        "env.num_envs": 512,
        "rollout.steps": 32,
    }


def test_the_tasks_tuning_beats_its_familys_which_beats_the_defaults():
    expected = tuned_file("atari.yaml") | tuned_file("atari/pong.yaml")
    for arguments in (["env=pong"], ["env=atari", "env.id=pong"], ["algo=ppo", "env=pong"]):
        assert composed(*arguments).items() >= expected.items()
    assert announced("env=pong") == expected
    assert composed("env=pong", "tuned=none")["algo.lr"] == 4e-3 != expected["algo.lr"]
    assert announced("env=pong", "tuned=none") == {}


@pytest.mark.parametrize("env", ["env=atari", "env=pong"])
def test_pongs_tuning_stays_out_of_other_games(env):
    expected = composed(env, "env.id=breakout", "tuned=none") | tuned_file("atari.yaml")
    assert composed(env, "env.id=breakout") == expected
    assert expected["stop_at_score"] is None


@pytest.mark.parametrize("algo", ["algo=appo", "algo=es"])
def test_a_game_that_a_greedy_policy_can_stall_is_evaluated_by_sampling(algo):
    assert composed(algo, "env=atari", "env.id=breakout")["eval.deterministic"] is False


def test_a_chosen_group_beats_the_tuning_and_a_key_beats_both():
    assert composed("env=pong")["policy.conv_features"] != 512
    # 512 is also the default, which must not be mistaken for "not chosen".
    arguments = ("policy.conv=[[8,3,1]]", "policy=nature_cnn", "algo.lr=3e-4", "env=pong")
    chosen = composed(*arguments)
    assert chosen["policy.conv_features"] == 512
    assert chosen["policy.conv"] == [[8, 3, 1]]
    assert chosen["algo.lr"] == 3e-4
    assert not {"algo.lr", "policy.conv", "policy.conv_features"} & announced(*arguments).keys()
    assert composed("env=pong", "stop_at_score=null")["stop_at_score"] is None


def test_ppo_is_appo_without_workers():
    ppo, appo = composed("algo=ppo"), composed("algo=appo", "workers=0")
    assert {key for key in ppo if ppo[key] != appo[key]} == {"name"}


@pytest.mark.parametrize(
    "file", sorted((CONFIGS / "tuned").glob("*/**/*.yaml")), ids=lambda file: file.stem
)
def test_every_tuned_key_is_a_setting(file, gpu_with):
    algo, family, *task = file.relative_to(CONFIGS / "tuned").with_suffix("").parts
    family, task = ("gym", ["Any-v0"]) if family == "any" else (family, task)
    tuned = yaml.safe_load(file.read_text())
    by_cores, there = tuned.pop("with_gpu", {}), tuned.pop("with_env_on_gpu", {})

    def resolved(keys):
        keys |= {"env.id": task[0]} if task else {}
        return flatten(completed(resolve_call({"algo": algo, "env": family}, keys)).config)

    assert resolved({}).items() >= flatten(tuned).items()
    for cores, settings in by_cores.items():
        gpu_with(cores)
        found = resolved({"env.device": "learner"})
        assert found.items() >= (flatten(settings) | flatten(there)).items()


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group in presets.GROUPS for name in presets.files(group)]
)
def test_hydra_and_python_read_a_preset_alike(group, name):
    choices = {"algo": "sac", "env": "pong", group: name}
    (command,) = compose_or_sweep([*(f"{k}={v}" for k, v in choices.items()), "seed=3"])
    called = resolve_call(choices, {"seed": 3})
    assert called == command


def test_a_runs_config_gives_the_lightning_cli_the_same_settings():
    callback = "{class_path:lightning.pytorch.callbacks.EarlyStopping,init_args:{monitor:x}}"
    (command,) = compose_or_sweep(["algo=dqn", "env=pong", f"trainer.callbacks=[{callback}]"])
    config = completed(command).config
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    assert completed(fit.parse(["--config", "mine.yaml"])).config == config
    assert build(config).trainer_arguments["callbacks"][0].monitor == "x"


def test_fit_takes_lightnings_short_names_and_prints_its_config(capsys):
    words = "--model APPO --model.algo.epochs 1e1 --data RolloutDataModule --data.env GymSettings"
    main(["fit", *words.split(), "--data.env.id=CartPole-v1", "--print_config"])
    shown = flatten(yaml.safe_load(capsys.readouterr().out))
    assert (shown["algo.epochs"], shown["env.id"], shown["rollout.steps"]) == (
        10,
        "CartPole-v1",
        128,
    )


@pytest.mark.slow
def test_python_needs_neither_hydra_nor_a_parser():
    program = (
        "import sys, voltrl\nvoltrl.train('cartpole', total_steps=1, settings={'rollout.steps': 2})"
    )
    program += "\nprint([m for m in ('hydra', 'lightning.pytorch.cli') if m in sys.modules])"
    assert python("-c", program, fresh=True).stdout.endswith("[]\n")


class Decaying(voltrl.APPO):
    def __init__(self, decay: float = 0.5, sizes: tuple[int, int] = (1, 2), act=print, **kwargs):
        super().__init__(**kwargs)
        self.given = decay, sizes, act


def test_a_module_of_ones_own_gets_typed_arguments_and_passes_on_the_rest(monkeypatch):
    monkeypatch.setattr(voltrl, "Decaying", Decaying, raising=False)

    def model(**arguments):
        keys = {f"module_kwargs.{name}": value for name, value in arguments.items()}
        keys |= {"module": "voltrl.Decaying", "policy.hidden": [3]}
        return build(completed(resolve_call({"env": "cartpole"}, keys)).config).algorithm

    assert model().given == (0.5, (1, 2), print)
    made = model(decay="1e-2", sizes=[3, 4])
    assert made.given == (0.01, (3, 4), print)
    assert (made.algo, made.policy_settings) == (APPOSettings(), PolicySettings(hidden=[3]))
    with pytest.raises(SetupError, match="decay cannot take True"):
        model(decay=True)
    with pytest.raises(SetupError, match="decoy is not a setting"):
        model(decoy=1)


def test_a_file_of_ones_own_may_choose_groups_and_loses_to_a_later_group_and_a_key():
    for group in ("experiment", "algo"):
        Path("conf", group).mkdir(parents=True)
    header = "# @package _global_\ndefaults: "
    Path("conf/algo/deep.yaml").write_text(header + "[ppo, _self_]\npolicy: {hidden: [9]}")
    Path("conf/experiment/a.yaml").write_text(
        header + "[override /algo: deep, override /env: cartpole]\nalgo: {lr: 1e-5, epochs: 7}"
    )
    words = ("--config-dir", "conf", "+experiment=a", "algo.epochs=2")
    found = composed(*words)
    keys = ("name", "workers", "policy.hidden", "algo.lr", "algo.epochs")
    assert [found[key] for key in keys] == ["deep-cartpole", 0, [9], 1e-5, 2]
    assert composed(*words, "policy=mlp")["policy.hidden"] == [64, 64]


def test_the_kinds_of_mappo_differ_in_one_setting():
    plain = composed("algo=mappo", "env=driving")
    for algo, change in [
        ("rmappo", {"policy.recurrent": "gru"}),
        ("ippo", {"policy.critic": "separate"}),
    ]:
        assert composed(f"algo={algo}", "env=driving") == plain | change | {
            "name": f"{algo}-driving"
        }


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("algo.lrr=1", "algo.lrr is not a setting. Did you mean algo.lr?"),
        ("+algo.lrr=1", "algo.lrr is not a setting. Did you mean algo.lr?"),
        ("algo.ent_coef=0.1", "Did you mean algo.entropy_weight?"),
        ("n_steps=64", "Did you mean rollout.steps?"),
        ("+algo.learning_rate=0.1", "Did you mean algo.lr?"),
        ("algo.batch_size=64", "Stable-Baselines3's batch_size is algo.minibatch_size."),
        ("algo.extensions=[voltrl.RDN]", "Cannot import voltrl.RDN"),
        ("algo.extensions=[torch.nn.ReLU]", "is not a subclass of"),
        ("algo.extensions=[{weight:1}]", "names no class"),
        ("algo.extensions=[{path:voltrl.RND,wait:1}]", "unexpected keyword argument 'wait'"),
        ("algo.extensions=[{path:voltrl.RND,weight:-1}]", "weight=-1 is out of range"),
        ("gamma=0.9", "Did you mean algo.gamma?"),
        ("env.frame_skip=2", "env.frame_skip does not apply to the chosen env"),
        ("algo.lr=abc", "algo.lr cannot take abc. Give it a number."),
        ("env.num_envs=2.5", "env.num_envs cannot take 2.5. Give it a whole number."),
        ("policy.recurrent=rnn", "Give it one of none, gru, lstm"),
        ("algo.gamma=1.5", "algo.gamma=1.5 is out of range. Use a number at least 0 and at most 1"),
        ("algo.lr=nan", "algo.lr=nan is not a number"),
        ("algo.lr=inf", "algo.lr=inf is out of range"),
        ("stop_at_score=nan", "stop_at_score=nan is not a number"),
        ("algo.lr_schedule=[[nan,1]]", "algo.lr_schedule=[[nan, 1.0]] is not a number"),
        ("total_steps=1.5e0", "total_steps cannot take 1.5. Give it a whole number"),
        ("algo.lr_schedule=[[5,1],[2,0]]", "is not a schedule"),
        (
            "total_steps=null",
            "algo.lr_schedule=linear falls to 0 at total_steps, which is not set",
        ),
        ("env=pongg", "env=pongg is unknown. Did you mean pong?"),
        ("env=gym", "env.id=CartPole-v1"),
        ("env.id=CartPol-v1", "Did you mean: `CartPole`"),
        ("env.id=tiny_envs:Wordy-v0", "is not supported. Use Discrete"),
        ("policy=nature_cnn", "policy.encoder=cnn needs an image"),
        ("precision=bf16-true", "Use one of 32-true, bf16-mixed, 16-mixed"),
        ("trainer.max_epoch=1", "trainer.max_epoch is not an argument of Lightning's Trainer"),
        ("trainer.gradient_clip_val=1", "Set algo.max_grad_norm"),
        ("trainer.accumulate_grad_batches=2", "Set algo.minibatch_size"),
        ("init_from=nowhere", "There is no checkpoint at nowhere"),
        ("total_steps=true", "total_steps cannot take True. Give it a whole number, or null."),
        ("policy.hidden=[1.5]", "a list in square brackets, with each entry a whole number"),
        ("run_dir=${sead}", "run_dir: Interpolation key 'sead' not found"),
        ("trainer.callbacks=[Nothing]", "trainer.callbacks"),
        ("algo=null", "algo=null is unknown"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_nothing_behind(mistake, advice, capsys):
    with pytest.raises(SystemExit) as stopped:
        train(*QUICK, "algo.lr_schedule=linear", mistake)
    error = capsys.readouterr().err
    assert stopped.value.code == 2
    assert advice in error
    assert len(error.splitlines()) <= 3
    assert list(Path().iterdir()) == []


def test_fit_explains_a_mistake_in_a_file(capsys):
    config = compose_or_sweep(list(QUICK))[0].config
    config["model"]["init_args"]["algo"]["epoch"] = 3
    Path("config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit):
        main(["fit", "--config", "config.yaml"])
    assert "algo.epoch is not a setting. Did you mean algo.epochs?" in capsys.readouterr().err


def test_help_lists_the_choices_without_importing_torch():
    done = python("-X", "importtime", TRAIN_PY, "--help")
    assert "cartpole" in done.stdout
    assert "gae_lambda" in done.stdout
    assert "(Stable-Baselines3: ent_coef)" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize("algo", ["ppo", "sac", "dqn", "a2c_per", "bc", "es"])
def test_help_shows_the_common_settings_unless_it_is_asked_for_all(algo, capsys):
    def keys(*more):
        main(["train", "--help", f"algo={algo}", "env=cartpole", *more])
        lines = re.findall(r"^([\w.]+)=\S", capsys.readouterr().out, re.MULTILINE)
        return set(lines) - set(presets.GROUPS)

    common = keys()
    assert 18 <= len(common) <= 28
    assert {"algo.lr", "env.id", "total_steps"} <= common < keys("--all")
    assert keys("--all") >= {
        key for key in composed(f"algo={algo}", "env=cartpole") if "." not in key
    }


def test_each_of_stable_baselines_names_leads_to_a_setting():
    assert set(STABLE_BASELINES.values()) <= known_keys()


def test_the_evaluation_opponent_has_two_names():
    config = composed("env=bridge", "env.eval_opponent=pass", "env.eval_opponents=[rules]")
    assert (config["env.rival"], config["env.other_rivals"]) == ("pass", ["rules"])


def test_a_copy_of_a_choice_and_a_class_of_ones_own_take_overrides():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/gym.yaml").write_text("defaults:\n  - /schema/GymSettings@_here_\n")
    Path("conf/env/mine.yaml").write_text("class_path: tiny_games.RelaySettings\n")
    assert composed("--config-dir=conf", "env=cartpole", "env.num_envs=3")["env.num_envs"] == 3
    run = train("--config-dir=conf", "algo=ppo", "env=mine", "env.num_envs=3", "total_steps=1")
    assert summary(run)["env_steps"] == 3 * 128


def test_the_resolved_config_shows_the_tuned_values(capsys):
    main(["train", "env=pong", "--cfg", "job", "--resolve"])
    shown = flatten(yaml.safe_load(capsys.readouterr().out))
    assert shown.items() >= tuned_file("atari/pong.yaml").items()


def test_a_lightning_cli_of_ones_own_builds_our_classes(monkeypatch):
    monkeypatch.setattr("sys.argv", ["mine.py"])
    words = ["--model.algo.lr=0.5", "--data.env.id=CartPole-v1", "--trainer.logger=false"]
    words.insert(0, "--data.env=voltrl.settings.GymSettings")
    set_parsing_settings(subclasses_enabled=[EnvSettings])
    cli = LightningCLI(voltrl.DQN, voltrl.TransitionDataModule, args=words, run=False)
    assert (cli.model.algo.lr, cli.datamodule.env.id) == (0.5, "CartPole-v1")
