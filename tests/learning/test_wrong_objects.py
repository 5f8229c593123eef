"""Objects that the algorithms and their DataModules cannot use."""

import pytest
import torch
from lightning.pytorch import Trainer

import voltrl
from voltrl.settings import SetupError

ENV = "CartPole-v1"


@pytest.mark.parametrize("name", ["APPO", "MAPPO", "A2C", "BC", "ES", "SAC", "DQN"])
@pytest.mark.parametrize("argument", ["algo", "policy"])
def test_a_module_is_no_settings(name, argument):
    with pytest.raises(SetupError, match=f"as {argument}, and got a Linear"):
        getattr(voltrl, name)(**{argument: torch.nn.Linear(4, 2)})


@pytest.mark.parametrize(
    ("name", "given", "needed"),
    [
        ("APPO", "Transition", "Rollout"),
        ("APPO", "Demonstration", "Rollout"),
        ("BC", "Rollout", "Demonstration"),
        ("A2CPER", "Rollout", "Replay"),
    ],
)
def test_the_datamodule_that_an_algorithm_needs_is_named(name, given, needed):
    data = getattr(voltrl, f"{given}DataModule")(ENV, workers=0)
    with pytest.raises(SetupError, match=f"Use voltrl.{needed}DataModule"):
        Trainer(max_epochs=1, logger=False).fit(getattr(voltrl, name)(), data)


@pytest.mark.parametrize("teacher", ["demos.npz", torch.utils.data.TensorDataset(torch.zeros(3))])
def test_recorded_data_is_no_teacher(teacher):
    with pytest.raises(SetupError, match="A teacher plays in the environment"):
        voltrl.DemonstrationDataModule(ENV, teacher=teacher)


def test_a_module_is_no_start():
    with pytest.raises(SetupError, match="init_from cannot take a Linear"):
        voltrl.train(ENV, total_steps=1, run_dir="run", init_from=torch.nn.Linear(4, 2))
