"""TorchRL's collectors, buffers and losses under the Trainer, and our policies in its rollouts."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from harness import TESTS, fresh_policy, python
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import GymEnv, InitTracker, SerialEnv, TransformedEnv
from torchrl.modules import EGreedyModule, GRUModule, ProbabilisticActor, QValueActor, ValueOperator
from torchrl.objectives import A2CLoss, ClipPPOLoss, DQNLoss, HardUpdate

import voltrl
from voltrl.settings import GymSettings, RolloutSettings, SetupError

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": -1}


def fit(model, data, steps, *callbacks, resume=None, **options):
    trainer = Trainer(callbacks=[voltrl.Budget(steps), *callbacks], **QUIET | options)
    trainer.fit(model, data, ckpt_path=resume, weights_only=True)
    return trainer


def cartpole(**options):
    return GymEnv("CartPole-v1", categorical_action_encoding=True, **options)


def on_policy(kind=ClipPPOLoss, **options):
    logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=Categorical, return_log_prob=True
    )
    loss = kind(actor, ValueOperator(nn.Linear(4, 1), ["observation"]))
    return voltrl.LossAlgorithm(loss, actor, lr=0.01, **options)


def dqn(capacity=48):
    """On CartPole with a time limit, where a step is worth 1 and no episode terminates."""
    seed_everything(0, verbose=False)
    env = cartpole(max_episode_steps=4)
    values = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    policy = TensorDictSequential(values, EGreedyModule(env.action_spec, 1.0, 0.0, 400))
    loss = DQNLoss(values, action_space="categorical", loss_function="l2")
    loss.make_value_estimator(gamma=0.5)
    model = voltrl.LossAlgorithm(
        loss, policy, HardUpdate(loss, value_network_update_interval=15), 0.05
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=32)
    return model, voltrl.CollectorDataModule(Collector(env, policy, frames_per_batch=20), buffer)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_loss_with_a_buffer_and_target_networks_learns_the_value_known_by_hand(precision):
    model, data = dqn()
    trainer = fit(model, data, 220, precision=precision)
    # A reward of 1 for ever, at a discount of 0.5.
    found = model.loss_module.value_network(TensorDict(observation=torch.zeros(4)))["action_value"]
    assert found.tolist() == pytest.approx([2, 2], abs=0.1)
    assert (data.progress.env_steps, data.progress.episodes) == (220, 55)
    assert float(trainer.callback_metrics["train/return"]) == 4
    assert float(model.policy[1].eps) == pytest.approx(1 - 220 / 400, abs=1e-4)


def test_a_checkpoint_restores_the_buffer_the_counts_and_the_targets():
    model, data = dqn()
    fit(model, data, 100).save_checkpoint("dqn.ckpt")
    stored = data.replay_buffer.storage[:]["observation"].clone()
    again, more = dqn()
    seen = []

    def look(*_):
        seen.append((more.replay_buffer.storage[:]["observation"].clone(), more.progress.env_steps))
        torch.testing.assert_close(again.state_dict(), model.state_dict())

    fit(again, more, 140, LambdaCallback(on_train_start=look), resume="dqn.ckpt")
    torch.testing.assert_close(seen, [(stored, 100)])
    assert (more.progress.env_steps, float(again.policy[1].eps)) == (140, pytest.approx(0.65))


@pytest.mark.parametrize("kind", [ClipPPOLoss, A2CLoss])
def test_on_policy_batches_come_from_the_present_weights(kind):
    model, gaps = on_policy(kind, epochs=2, minibatch_size=16), []

    def compare(trainer, model, batch, _):
        now = model.policy.get_dist(batch.select("observation")).log_prob(batch["action"])
        gaps.append(float((now.detach() - batch["action_log_prob"]).abs().max()))

    data = voltrl.CollectorDataModule(
        lambda _: Collector(cartpole(), model.policy, frames_per_batch=32)
    )
    trainer = fit(model, data, 96, LambdaCallback(on_train_batch_start=compare))
    assert (len(gaps), trainer.global_step) == (3, 3 * 2 * 2)
    assert max(gaps) < 1e-5


def test_a_loss_that_makes_parts_on_first_use_is_restored():
    def parts():
        model = on_policy()
        collector = Collector(cartpole(), model.policy, frames_per_batch=16)
        return model, voltrl.CollectorDataModule(collector)

    fit(*parts(), 16).save_checkpoint("ppo.ckpt")
    assert fit(*parts(), 48, resume="ppo.ckpt").global_step == 3


def test_it_feeds_a_module_that_knows_nothing_of_voltrl_until_the_collector_ends():
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.shapes = nn.Linear(4, 1), []

        def training_step(self, batch):
            self.shapes.append(batch.shape)
            return self.layer(batch["observation"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for budget, batches in ((32, 2), (999, 3)):
        collector = Collector(SerialEnv(2, cartpole), frames_per_batch=16, total_frames=48)
        fit(model := Plain(), voltrl.CollectorDataModule(collector), budget)
        assert model.shapes == [(2, 8)] * batches


def test_a_share_of_an_update_is_carried_to_the_next_step():
    model, data = dqn()
    collector = Collector(cartpole(), model.policy, frames_per_batch=1)
    data = voltrl.CollectorDataModule(collector, data.replay_buffer, updates_per_step=0.25)
    # The first 31 steps fill one batch of the buffer.
    assert fit(model, data, 71).global_step == 10


def test_a_buffer_that_returns_its_indices_apart_gets_priorities_too():
    model, data = dqn()
    options = {"storage": LazyTensorStorage(48), "batch_size": 32}
    buffer = PrioritizedReplayBuffer(alpha=1, beta=1, **options)
    fit(model, voltrl.CollectorDataModule(data.collector, buffer), 60)
    assert len(buffer.sample(return_info=True)[1]["priority_weight"].unique()) > 5


def test_a_later_fit_goes_on_from_a_checkpoint_and_ends_the_episode_that_was_cut():
    model, data = dqn(capacity=999)
    data = voltrl.CollectorDataModule(
        Collector(cartpole(max_episode_steps=7), model.policy, frames_per_batch=20),
        data.replay_buffer,
        updates_per_step=0.05,
    )
    fit(model, data, 40).save_checkpoint("early.ckpt")
    fit(model, data, 100)
    fit(model, data, 60, resume="early.ckpt")
    assert (data.progress.env_steps, len(data.replay_buffer)) == (60, 60)
    cut = data.replay_buffer[:]["next", "truncated"].flatten().nonzero().flatten()
    assert cut.tolist() == [6, 13, 20, 27, 34, 39, 46, 53]


def test_a_later_fit_does_not_repeat_the_first_ones_steps():
    model, _ = dqn()

    def make(rank):
        (env := cartpole()).set_seed(rank)
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), batch_size=8)
        return Collector(env, model.policy, frames_per_batch=20, replay_buffer=buffer)

    data = voltrl.CollectorDataModule(make, updates_per_step=0.05)
    for steps in (20, 40):
        fit(model, data, steps)
    seen = data.replay_buffer[:]["observation"]
    assert len(seen) == len(seen.unique(dim=0)) == 40


def test_a_collector_that_has_ended_is_not_waited_for():
    model = on_policy()
    collector = Collector(cartpole(), model.policy, frames_per_batch=8, total_frames=8)
    fit(model, data := voltrl.CollectorDataModule(collector), 99)
    with pytest.raises(SetupError, match="all its total_frames"):
        fit(model, data, 99)


def ratios_at_the_start(policy, critic, env, precision="32-true", **options):
    loss, found = ClipPPOLoss(policy, critic), []
    loss.register_forward_hook(lambda _, __, outputs: found.append(float(outputs["max_ratio"])))
    data = voltrl.CollectorDataModule(Collector(env, policy, frames_per_batch=64))
    fit(voltrl.LossAlgorithm(loss, policy, lr=0, **options), data, 64, precision=precision)
    return found


def sharp_actor(*layers, reads="observation", width=4):
    nn.init.normal_((head := nn.Linear(width, 2)).weight, std=20)
    logits = TensorDictSequential(*layers, TensorDictModule(head, [reads], ["logits"]))
    options = {"distribution_class": Categorical, "return_log_prob": True}
    return ProbabilisticActor(logits, ["logits"], **options)


@pytest.mark.parametrize("make", [cartpole, lambda: SerialEnv(2, cartpole)])
def test_a_recurrent_loss_gets_its_steps_in_order(make):
    env = TransformedEnv(make(), InitTracker())
    memory = GRUModule(4, 8, in_key="observation", out_key="embedded")
    env.append_transform(memory.make_tensordict_primer())
    critic = TensorDictSequential(memory, ValueOperator(nn.Linear(8, 1), ["embedded"]))
    actor = sharp_actor(memory, reads="embedded", width=8)
    ratios = ratios_at_the_start(actor, critic, env, minibatch_size=32)
    assert ratios == pytest.approx([1, 1], abs=1e-4)


def test_mixed_precision_does_not_move_ppos_ratio():
    critic = ValueOperator(nn.Linear(4, 1), ["observation"])
    ratios = ratios_at_the_start(sharp_actor(), critic, cartpole(), "bf16-mixed")
    assert ratios == pytest.approx([1], abs=1e-4)


def test_voltrls_collector_feeds_one_of_torchrls_losses():
    source = voltrl.RolloutDataModule("CartPole-v1", RolloutSettings(4), workers=0)
    fit(voltrl.APPO(), source, 1)
    (collector := source.collector).postproc = voltrl.agent_steps
    model, data = dqn()
    data = voltrl.CollectorDataModule(collector, data.replay_buffer, updates_per_step=0.25)
    # Eight updates on the first 32 steps, and one before the Budget sees the next 32.
    assert fit(model, data, 64).global_step == 9
    collector.shutdown()
    assert source.collector.next().shape == (8, 4)
    source.close()


def test_only_the_named_outputs_are_minimised():
    model = on_policy(loss_keys=["loss_critic"])
    before = deepcopy(model.loss_module.state_dict())
    collector = Collector(cartpole(), model.policy, frames_per_batch=16)
    fit(model, voltrl.CollectorDataModule(collector), 16)
    after = model.loss_module.state_dict()
    moved = [k for k, x in before.items() if torch.is_tensor(x) and not x.equal(after[k])]
    assert moved and all(name.startswith("critic") for name in moved)


@pytest.mark.slow
def test_train_lets_a_users_objects_overrule_defaults_but_not_chosen_settings():
    def run(resume=False, **settings):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), batch_size=8)
        objects = {"collector": small_batches, "replay_buffer": buffer, "resume": resume}
        settings = {"eval.episodes": 1, "algo.lr_schedule": "constant"} | settings
        voltrl.train("Pendulum-v1", "sac", run_dir="run", settings=settings, workers=0, **objects)
        return len(buffer)

    def small_batches(env, policy):
        return Collector(env, policy, frames_per_batch=3 * env.num_envs)

    for key, value in {"rollout.steps": 32, "replay.batch_size": 256}.items():
        with pytest.raises(SetupError, match=f"{key}={value}"):
            run(total_steps=24, **{key: value})
    assert run(total_steps=24) == 24
    assert run(total_steps=48, resume=True) == 48


def test_what_would_learn_wrongly_or_is_of_the_wrong_kind_is_refused():
    model, data = dqn()
    ppo = on_policy()
    collector = Collector(cartpole(), ppo.policy, frames_per_batch=32)
    for mistake, said in [
        (lambda: voltrl.LossAlgorithm(model.loss_module, model.policy), "would never move"),
        (lambda: voltrl.LossAlgorithm(model.policy, model.policy), "loss_module cannot be"),
        (lambda: voltrl.LossAlgorithm(ppo.loss_module, deepcopy(ppo.policy)), "never improve"),
        (lambda: fit(on_policy(), voltrl.CollectorDataModule(collector), 1), "never improve"),
        (
            lambda: voltrl.LossAlgorithm(ppo.loss_module, ppo.policy, model.target_updater),
            "another",
        ),
        (lambda: voltrl.CollectorDataModule(lambda env, policy: collector), "one argument"),
        (lambda: voltrl.CollectorDataModule(cartpole()), "is not a TorchRL collector"),
        (lambda: voltrl.CollectorDataModule(collector, TensorDictReplayBuffer()), "batch_size"),
        (lambda: fit(ppo, voltrl.CollectorDataModule(collector, data.replay_buffer), 1), "order"),
    ]:
        with pytest.raises(SetupError, match=said):
            mistake()


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_policy_with_memory_acts_in_a_rollout_as_it_does_in_predict(one_hot, tracked):
    policy = fresh_policy(GymSettings("CartPole-v1"), recurrent="gru")
    nn.init.normal_(policy.groups[0].action_head.linear.weight, std=5)
    env = GymEnv("CartPole-v1", categorical_action_encoding=not one_hot, max_episode_steps=5)
    env = TransformedEnv(env, InitTracker()) if tracked else env
    module = policy.as_tensordict_module()
    state = None
    for step in env.rollout(12, module, break_when_any_done=False):
        action, state = policy.predict(step["observation"].numpy(), state)
        assert action == (step["action"].long().argmax() if one_hot else step["action"])
        torch.testing.assert_close(step["next", "recurrent_state"], torch.tensor(state[0]))
        state = None if step["next", "done"] else state


def test_a_policy_obeys_the_masks_of_a_batch_and_samples_for_a_collector():
    policy = fresh_policy(GymSettings("CartPole-v1"))
    module = policy.as_tensordict_module()
    masks = torch.eye(2, dtype=torch.bool)[torch.tensor([[0, 1, 1], [1, 0, 0]])]
    step = TensorDict(observation=torch.zeros(2, 3, 4), action_mask=masks, batch_size=[2, 3])
    assert module(step)["action"].tolist() == [[0, 1, 1], [1, 0, 0]]
    one_hot = GymEnv("CartPole-v1", categorical_action_encoding=False)
    assert policy.as_tensordict_module(one_hot)(step)["action"].tolist() == masks.tolist()
    assert Collector(one_hot, module, frames_per_batch=4).next()["action"].shape == (4, 2)
    batch = Collector(cartpole(), module, frames_per_batch=32).next()
    assert batch["action"].tolist() != policy.predict(batch["observation"].numpy())[0].tolist()


RANKS = """
import runpy, sys, torch, voltrl
def leave(self, trainer, model):
    torch.save((model.state_dict(), seen), f"rank{trainer.global_rank}.pt")
def look(self, trainer, model, batch, _):
    seen[:] = [batch["observation"], trainer.datamodule.progress.env_steps]
seen = []
voltrl.Budget.on_fit_end, voltrl.Budget.on_train_batch_start = leave, look
exec(open(EXAMPLE).read())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("td3", 2200), ("ppo", 2048)])
def test_an_example_has_equal_weights_and_different_experience_on_two_ranks(name, steps):
    example = TESTS.parent / "examples" / f"torchrl_{name}.py"
    Path("ranks.py").write_text(f"EXAMPLE = {str(example)!r}{RANKS}")
    python("ranks.py", steps, 2, GLOO_SOCKET_IFNAME="lo")
    (first, seen), (second, other) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(
        *({k: x for k, x in w.items() if torch.is_tensor(x)} for w in (first, second)),
        rtol=0,
        atol=0,
    )
    assert not torch.equal(seen[0], other[0])
    assert seen[1] == other[1] == steps
