from pathlib import Path

import pytest
import yaml
from harness import QUICK, TRAIN_PY, python, summary, train

from voltrl.cli import main
from voltrl.cli.errors import STABLE_BASELINES
from voltrl.cli.train import compose_or_sweep
from voltrl.plugins import CONFIGS
from voltrl.settings import A2CPERSettings, APPOSettings, DQNSettings, GymSettings
from voltrl.settings.run import all_defaults
from voltrl.utils.flat import Command, flatten


def composed(*arguments):
    (config,) = compose_or_sweep(list(arguments))
    del config["command"]
    return flatten(config)


def announced(*arguments):
    """The tuned settings that a run would print."""
    (config,) = compose_or_sweep(list(arguments))
    return Command.from_plain(config.pop("command")).tuned_in(flatten(config))


def tuned_file(name):
    return flatten(yaml.safe_load((CONFIGS / "tuned/ppo" / name).read_text()) | {"with_gpu": {}})


@pytest.fixture
def gpu_with(monkeypatch):
    def pretend(cores):
        monkeypatch.setattr("voltrl.cli.hardware.has_gpu", lambda: True)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", sorted((CONFIGS / "tuned").glob("*/**/*.yaml")), ids=lambda file: file.stem
)
def test_every_tuned_key_is_a_setting(file, gpu_with):
    algo, family, *task = file.relative_to(CONFIGS / "tuned").with_suffix("").parts
    family, task = ("gym", ["Any-v0"]) if family == "any" else (family, task)
    command = (f"algo={algo}", f"env={family}", *(f"env.id={name}" for name in task))
    tuned = yaml.safe_load(file.read_text())
    by_cores, there = tuned.pop("with_gpu", {}), tuned.pop("with_env_on_gpu", {})
    assert composed(*command).items() >= flatten(tuned).items()
    for cores, settings in by_cores.items():
        gpu_with(cores)
        found = composed(*command, "env.device=learner")
        assert found.items() >= (flatten(settings) | flatten(there)).items()


def test_the_kinds_of_mappo_differ_in_one_setting():
    plain = composed("algo=mappo", "env=driving")
    for algo, change in [
        ("rmappo", {"policy.recurrent": "gru"}),
        ("ippo", {"policy.critic": "separate"}),
    ]:
        assert composed(f"algo={algo}", "env=driving") == plain | change | {
            "name": f"{algo}-driving"
        }


@pytest.mark.slow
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
    config = compose_or_sweep(list(QUICK))[0]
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


def test_each_of_stable_baselines_names_leads_to_a_setting():
    keys = all_defaults(APPOSettings, GymSettings) | all_defaults(A2CPERSettings)
    keys |= all_defaults(DQNSettings)
    assert set(STABLE_BASELINES.values()) <= keys.keys()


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
