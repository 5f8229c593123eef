"""Each of TorchRL's losses trains the policy that collects, and resumes, as a `LossAlgorithm`."""

from copy import deepcopy

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import (
    MLP,
    Actor,
    BatchRenorm1d,
    DistributionalQValueActor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

import voltrl

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": -1}


def gaussian(env):
    layers = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    options = {"distribution_class": TanhNormal, "return_log_prob": True}
    return ProbabilisticActor(module, ["loc", "scale"], spec=env.action_spec, **options)


def categorical(env):
    module = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    options = {"distribution_class": OneHotCategorical, "return_log_prob": True}
    return ProbabilisticActor(module, ["logits"], spec=env.action_spec, **options)


def deterministic(env):
    return Actor(nn.Linear(3, 1), spec=env.action_spec)


def greedy(env):
    return QValueActor(nn.Linear(4, 2), spec=env.action_spec)


def distributional(env):
    return DistributionalQValueActor(
        MLP(4, (5, 2), depth=0), torch.arange(5.0), spec=env.action_spec
    )


def q(outputs=1, **options):
    return ValueOperator(MLP(4, outputs, num_cells=[4], **options), ["observation", "action"])


def v(inputs=3):
    return ValueOperator(nn.Linear(inputs, 1), ["observation"])


def q_of_each(key="action_value"):
    return TensorDictModule(nn.Linear(4, 2), ["observation"], [key])


RENORM = {"norm_class": BatchRenorm1d, "norm_kwargs": {"num_features": 4}}
ONE_HOT = {"action_space": "one-hot"}
LOSSES = {
    "SACLoss": (gaussian, lambda: ([q()], {})),
    "REDQLoss": (gaussian, lambda: ([q()], {"num_qvalue_nets": 3})),
    "CrossQLoss": (gaussian, lambda: ([q(**RENORM)], {})),
    "CQLLoss": (gaussian, lambda: ([q()], {"num_random": 2})),
    "IQLLoss": (gaussian, lambda: ([q(), v()], {})),
    "DDPGLoss": (deterministic, lambda: ([q()], {})),
    "TD3BCLoss": (deterministic, lambda: ([q()], {"bounds": (-2, 2)})),
    "DiscreteSACLoss": (categorical, lambda: ([q_of_each()], ONE_HOT | {"num_actions": 2})),
    "DiscreteIQLLoss": (categorical, lambda: ([q_of_each("state_action_value"), v(4)], ONE_HOT)),
    "DiscreteCQLLoss": (greedy, lambda: ([], ONE_HOT)),
    "DistributionalDQNLoss": (distributional, lambda: ([], {"gamma": 0.9})),
    "KLPENPPOLoss": (gaussian, lambda: ([v()], {})),
    "ReinforceLoss": (gaussian, lambda: ([v()], {})),
}


def parts(name):
    make_policy, make_rest = LOSSES[name]
    env = GymEnv("Pendulum-v1" if make_policy in (gaussian, deterministic) else "CartPole-v1")
    policy, (networks, options) = make_policy(env), make_rest()
    loss = getattr(objectives, name)(policy, *networks, **options)
    has_targets = any(key.startswith("target_") for key, _ in loss.named_children())
    updater = objectives.SoftUpdate(loss, tau=0.5) if has_targets else None
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(64), batch_size=8)
    buffer = None if name in ("KLPENPPOLoss", "ReinforceLoss") else buffer
    collector = Collector(env, policy, frames_per_batch=8)
    data = voltrl.CollectorDataModule(collector, buffer, updates_per_step=0.25)
    return voltrl.LossAlgorithm(loss, policy, updater, lr=0.01), data


def tensors(module):
    return {k: x.clone() for k, x in module.state_dict().items() if torch.is_tensor(x)}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_moves_the_collectors_policy_and_resumes(name):
    model, data = parts(name)
    before = deepcopy(list(data.collector.policy.parameters()))
    trainer = Trainer(callbacks=[voltrl.Budget(24)], **QUIET)
    trainer.fit(model, data)
    trainer.save_checkpoint("last.ckpt")
    after = list(data.collector.policy.parameters())
    assert all(x.isfinite().all() and not x.equal(y) for x, y in zip(after, before, strict=True))

    again, more = parts(name)
    seen = []
    look = LambdaCallback(on_train_start=lambda *_: seen.append(tensors(again)))
    resumed = Trainer(callbacks=[voltrl.Budget(40), look], **QUIET)
    resumed.fit(again, more, ckpt_path="last.ckpt", weights_only=True)
    torch.testing.assert_close(seen, [tensors(model)], rtol=0, atol=0)
    assert more.progress.env_steps == 40 and resumed.global_step > trainer.global_step
