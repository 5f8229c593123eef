"""The fused gradient step. Most tests run its traced graph as it is, without generating code."""

import gc
import weakref

import pytest
import torch
from harness import fit, logged, refusal, tiny, train
from hypothesis import given, strategies as st
from lightning.pytorch import Callback
from torch.fx.experimental.proxy_tensor import make_fx

from voltrl.learning import fusing, kernels
from voltrl.learning.batch import padded_size
from voltrl.policies.stored import read_checkpoint

BRIEF = "workers=0 env.num_envs=4 rollout.steps=8 policy.hidden=[8] eval.episodes=1 tuned=none "
BRIEF += "algo.optimizer=adam trainer.enable_progress_bar=false total_steps=192"
POINTING = "env=gym env.id=tiny_tensors:Pointing"
DISCRETE = f"{POINTING} env.kwargs.discrete=true"
SCHEDULED = "algo.clip_schedule=linear algo.entropy_weight=0.1 algo.entropy_schedule=linear"
REPLAY = "replay.warmup=32 replay.batch_size=8 replay.updates_per_step=0.1"
# SOAP's first steps blow rounding up, since most of its eigenvalues are then 0.
GENTLE_SOAP = "algo.optimizer=soap policy.hidden=[3] algo.lr=0.0003"
# An extension's rewards are a slice, which machine code must read with the right strides.
LINEAR_DQN = f"algo=dqn env=gym env.id=CartPole-v1 {REPLAY} policy.hidden=[] algo.dueling=false "
LINEAR_DQN += "algo.correct_returns=false algo.action_gap=0 algo.extensions=[tiny_seams.Bonus]"
compile_to_code = kernels.compiled


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each graph that a run makes, with the number of times that it has run."""
    made = []

    def interpreted(graph, *_):
        made.append(calls := [0])

        def run(inputs):
            calls[0] += 1
            with torch.no_grad():
                return graph(*inputs)

        return run

    monkeypatch.setattr(kernels, "compiled", interpreted)
    monkeypatch.setattr(fusing, "has_compiler", lambda: True)
    return made


def trained(name, settings):
    words = {word.partition("=")[0]: word for word in f"{BRIEF} {settings}".split()}
    return train(*words.values(), f"run_dir={name}").with_name(name)


def require_agreement(settings):
    """Train eagerly and fused, and return the number of gradient steps."""
    folders = [
        trained(name, f"{settings} compile={name == 'fused'}") for name in ("eager", "fused")
    ]
    eager, fused = map(read_checkpoint, folders)
    torch.testing.assert_close(fused["state_dict"], eager["state_dict"], rtol=1e-3, atol=2e-5)
    names = (folders[0] / "metrics.csv").read_text().partition("\n")[0].strip().split(",")
    for name in (name for name in names if name.startswith("learn/")):
        expected, found = ([value for _, value in logged(folder, name)] for folder in folders)
        assert found == pytest.approx(expected, rel=2e-3, abs=2e-5, nan_ok=True), name
    assert fused["global_step"] == eager["global_step"] > 0
    return fused["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "most_graphs"),
    [
        # The 32 decisions of a rollout do not fill three minibatches of 11.
        (f"algo=ppo {POINTING} algo.minibatch_size=11 {SCHEDULED} algo.extensions=[voltrl.RND]", 1),
        (f"algo=appo {POINTING} {GENTLE_SOAP} algo.epochs=1 algo.sil_weight=0.1", 2),
        (f"algo=ppo {POINTING} policy.recurrent=gru algo.chunk_length=2 algo.epochs=1", 1),
        pytest.param(
            "algo=mappo env=pettingzoo env.id=tiny_parallel:Unlike algo.minibatch_size=27",
            1,
            marks=pytest.mark.exhaustive,
        ),
        (f"algo=a2c {DISCRETE} env.kwargs.masked=true", 1),
        pytest.param(
            f"algo=a2c_per {POINTING} replay.warmup=8 replay.batch_size=8 {GENTLE_SOAP}",
            1,
            marks=pytest.mark.exhaustive,
        ),
        (f"algo=sac {POINTING} {REPLAY} algo.actor_every=1 algo.extensions=[voltrl.RND]", 1),
        (f"algo=bc teacher=random {DISCRETE} algo.minibatch_size=13", 1),
        (f"algo=dqn {DISCRETE} {REPLAY} replay.alpha=0.5 env.kwargs.masked=true", 1),
        pytest.param(
            f"algo=sac {POINTING} {REPLAY} algo.critic_form=crossq algo.max_grad_norm=1",
            2,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            f"algo=dqn {DISCRETE} {REPLAY} algo.extensions=[voltrl.RND]",
            1,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            f"algo=ppo {POINTING} algo.epochs=1 precision=bf16-mixed",
            1,
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_every_step_is_fused_and_gives_the_eager_weights_and_metrics(settings, most_graphs, graphs):
    assert require_agreement(settings) == sum(calls for (calls,) in graphs)
    assert len(graphs) <= most_graphs


@pytest.mark.slow
@pytest.mark.skipif(not kernels.has_compiler(), reason="There is no C++ compiler")
def test_machine_code_agrees_and_is_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "compiled", compile_to_code)
    monkeypatch.setattr(kernels, "user_cache_path", lambda *_, **__: tmp_path)
    settings = LINEAR_DQN
    require_agreement(settings)
    (file,) = tmp_path.glob("*.pt2")
    written = file.stat().st_mtime_ns
    trained("again", f"{settings} compile=true")
    assert read_checkpoint("again")["global_step"] > 0 and file.stat().st_mtime_ns == written
    found = (read_checkpoint(name)["state_dict"] for name in ("again", "fused"))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
def test_auto_switches_at_one_step_whether_or_not_the_run_is_continued(monkeypatch, graphs):
    monkeypatch.setattr(fusing, "_FEWEST_EAGER_STEPS", 2)
    monkeypatch.setattr(fusing, "_STEPS_TO_REPAY", 4)
    settings = "algo=a2c env=gym env.id=CartPole-v1 algo.lr_schedule=constant"
    whole = read_checkpoint(trained("whole", f"{settings} total_steps=256"))
    assert graphs == [[6]]
    # What is left after the cut would not itself repay compiling.
    trained("cut", f"{settings} total_steps=192")
    cut = read_checkpoint(trained("cut", f"{settings} total_steps=256"))
    assert graphs == [[6], [4], [2]]
    torch.testing.assert_close(cut["state_dict"], whole["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        "total_steps=160",
        "total_steps=256 max_seconds=100000",
        "total_steps=256 policy.hidden=[256]",
    ],
)
def test_auto_leaves_eager_a_run_that_might_not_repay_compiling(monkeypatch, graphs, settings):
    monkeypatch.setattr(fusing, "_FEWEST_EAGER_STEPS", 2)
    monkeypatch.setattr(fusing, "_STEPS_TO_REPAY", 4)
    assert read_checkpoint(trained("run", f"algo=a2c {POINTING} {settings}"))["global_step"] >= 5
    assert not graphs


def test_without_a_compiler_auto_is_eager_and_true_is_refused(monkeypatch, graphs, capsys):
    monkeypatch.setattr(fusing, "_FEWEST_EAGER_STEPS", 1)
    monkeypatch.setattr(fusing, "_STEPS_TO_REPAY", 1)
    monkeypatch.setattr(fusing, "has_compiler", lambda: False)
    assert read_checkpoint(trained("auto", f"algo=a2c {POINTING}"))["global_step"] == 6
    assert not graphs
    words = f"algo=a2c {POINTING} {BRIEF} compile=true run_dir=asked".split()
    assert "Install g++" in refusal(capsys, "train", *words)


class Compiling(Callback):
    compiles = True

    def setup(self, trainer, module, stage):
        module.compiles = self.compiles


class Watching(Compiling):
    """Sees, and halves, each gradient."""

    def __init__(self, compiles):
        self.compiles, self.lengths = compiles, []

    def on_after_backward(self, trainer, module):
        grads = [weight.grad.mul_(0.5) for weight in module.parameters()]
        self.lengths.append(float(torch.nn.utils.get_total_norm(grads)))


@pytest.mark.slow
def test_a_hook_sees_and_changes_every_gradient(graphs):
    hooks = [Watching(False), Watching(True)]
    algo = {"optimizer": "adam", "epochs": 2, "max_grad_norm": None}
    runs = [fit(tiny("Aim", space="box"), 2, algo=algo, callbacks=[hook]) for hook in hooks]
    assert graphs == [[4]]
    assert hooks[1].lengths == pytest.approx(hooks[0].lengths, rel=1e-3)
    assert runs[1].column("learn/grad_norm") == pytest.approx(
        runs[0].column("learn/grad_norm"), rel=1e-3
    )
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=1e-3, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fused_steps"), [("Annealed", [[1]]), ("Reading", [])])
def test_a_loss_that_cannot_be_fused_gives_the_eager_weights(
    name, fused_steps, graphs, caplog, capsys
):
    require_agreement(f"algo=ppo {POINTING} algo.epochs=1 module=tiny_seams.{name}")
    said = caplog.text + capsys.readouterr().err
    assert "not fused" in said
    assert {"Annealed": "Keep it in a buffer", "Reading": "tiny_seams.py:"}[name] in said
    assert graphs == fused_steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Standardizing", "Constrained"])
def test_padding_and_a_second_optimizer_change_nothing_in_a_users_algorithm(name, graphs):
    settings = f"algo=ppo {POINTING} algo.epochs=1 algo.minibatch_size=11 module=tiny_seams.{name}"
    assert require_agreement(settings) == sum(calls for (calls,) in graphs)


class Meddling(Compiling):
    """Does something to the algorithm before each rollout from the second on."""

    def __init__(self, compiles, change):
        self.compiles, self.change = compiles, change

    def on_train_batch_start(self, trainer, module, *_):
        if module.progress.updates:
            self.change(module)


def hook_the_encoder(module):
    module.policy.groups[0].trunks[1].encoder.register_forward_hook(lambda _, __, x: x / 2)


def lower_the_momentum(module):
    for group in module.trainer.optimizers[0].param_groups:
        group["betas"] = (0.9 * group["betas"][0], 0.999)


@pytest.mark.slow
@pytest.mark.parametrize(("change", "count"), [(hook_the_encoder, 1), (lower_the_momentum, 3)])
def test_a_callbacks_changes_count_and_are_not_compiled_for_ever(change, count, graphs):
    hooks, env = (Meddling(way, change) for way in (False, True)), tiny("Aim", space="box")
    algo, policy = {"optimizer": "adam", "epochs": 1}, {"hidden": [4]}
    runs = [fit(env, 5, algo=algo, policy=policy, callbacks=[hook]) for hook in hooks]
    assert graphs == [[1]] * count
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=1e-3, atol=2e-5)


@pytest.mark.slow
def test_a_finished_run_is_not_kept_in_memory(graphs):
    run = fit(tiny("Aim", space="box"), 1, algo={"epochs": 1}, callbacks=[Compiling()])
    kept = [weakref.ref(x) for x in (run.model, run.trainer.datamodule)]
    del run
    gc.collect()
    assert graphs == [[1]] and [each() for each in kept] == [None, None]


@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.booleans(), st.booleans())
def test_the_quicker_operations_equal_torchs(sizes, left_turned, right_turned):
    rows, inner, columns = (size if size % 3 else size % 5 + 1 for size in sizes)
    left = torch.randn(inner, rows).T if left_turned else torch.randn(rows, inner)
    right = torch.randn(columns, inner).T if right_turned else torch.randn(inner, columns)

    def layer(left, right, bias):
        return torch.addmm(bias, left, right).tanh(), *torch._foreach_norm([left @ right])

    given = (left, right, torch.randn(columns))
    graph = make_fx(layer, kernels.DECOMPOSITIONS)(*given)
    torch.testing.assert_close(graph(*given), layer(*given), rtol=1e-5, atol=1e-5)


def test_batches_are_padded_to_two_sizes_in_each_doubling():
    assert sorted({padded_size(rows) for rows in range(1, 65)}) == [8, 12, 16, 24, 32, 48, 64]
    assert all(rows <= padded_size(rows) < 1.5 * rows for rows in range(8, 500))
    assert padded_size(24_576) == 24_576


def test_an_algorithm_without_gradients_refuses_it(capsys):
    assert "Set compile=false" in refusal(capsys, "train", "algo=es", "env=maze", "compile=true")
