"""Reinforcement learning on PyTorch Lightning and TorchRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voltrl.algorithms.a2c.a2c import A2C as A2C, A2CPER as A2CPER
    from voltrl.algorithms.bc.bc import BC as BC, DemonstrationDataModule as DemonstrationDataModule
    from voltrl.algorithms.dqn.dqn import DQN as DQN
    from voltrl.algorithms.es.data import PopulationDataModule as PopulationDataModule
    from voltrl.algorithms.es.es import ES as ES
    from voltrl.algorithms.iql.iql import IQL as IQL
    from voltrl.algorithms.ppo.appo import APPO as APPO, MAPPO as MAPPO
    from voltrl.algorithms.sac.sac import SAC as SAC
    from voltrl.api import (
        Run as Run,
        check as check,
        collect as collect,
        compare as compare,
        evaluate as evaluate,
        train as train,
        tune as tune,
    )
    from voltrl.collectors.trajectories import Trajectories as Trajectories
    from voltrl.data.collector import CollectorDataModule as CollectorDataModule
    from voltrl.data.dataset import DatasetDataModule as DatasetDataModule
    from voltrl.data.replay import ReplayDataModule as ReplayDataModule
    from voltrl.data.rollouts import RolloutDataModule as RolloutDataModule
    from voltrl.data.transitions import TransitionDataModule as TransitionDataModule
    from voltrl.envs.contract import BatchedEnv as BatchedEnv
    from voltrl.envs.env_spec import AgentGroup as AgentGroup, EnvSpec as EnvSpec
    from voltrl.extensions.rnd import RND as RND
    from voltrl.learning.actor_critic import ActorCriticAlgorithm as ActorCriticAlgorithm
    from voltrl.learning.algorithm import Algorithm as Algorithm
    from voltrl.learning.batch import (
        Minibatch as Minibatch,
        PolicyOutput as PolicyOutput,
        TrainBatch as TrainBatch,
    )
    from voltrl.learning.extension import Extension as Extension
    from voltrl.learning.gradient import GradientAlgorithm as GradientAlgorithm
    from voltrl.learning.loss_algorithm import LossAlgorithm as LossAlgorithm
    from voltrl.objectives.advantages import gae as gae
    from voltrl.objectives.ranks import sum_over_ranks as sum_over_ranks
    from voltrl.plugins import Plugin as Plugin
    from voltrl.policies.network import (
        ActorCritic as ActorCritic,
        Distribution as Distribution,
        Network as Network,
    )
    from voltrl.policies.policy import Policy as Policy
    from voltrl.policies.stored import load as load
    from voltrl.replay.buffer import ReplayBuffer as ReplayBuffer, ReplaySample as ReplaySample
    from voltrl.replay.flattening import agent_steps as agent_steps
    from voltrl.replay.sequences import SequenceBuffer as SequenceBuffer
    from voltrl.replay.transitions import TransitionBuffer as TransitionBuffer
    from voltrl.runs.budget import Budget as Budget

# Imported on first use, so that workers, `load` and `--help` do not pay for Lightning.
_EXPORTS = {
    "algorithms.a2c.a2c": ["A2C", "A2CPER"],
    "algorithms.bc.bc": ["BC", "DemonstrationDataModule"],
    "algorithms.dqn.dqn": ["DQN"],
    "algorithms.es.data": ["PopulationDataModule"],
    "algorithms.es.es": ["ES"],
    "algorithms.iql.iql": ["IQL"],
    "algorithms.ppo.appo": ["APPO", "MAPPO"],
    "algorithms.sac.sac": ["SAC"],
    "api": ["Run", "check", "collect", "compare", "evaluate", "train", "tune"],
    "collectors.trajectories": ["Trajectories"],
    "data.collector": ["CollectorDataModule"],
    "data.dataset": ["DatasetDataModule"],
    "data.rollouts": ["RolloutDataModule"],
    "data.replay": ["ReplayDataModule"],
    "data.transitions": ["TransitionDataModule"],
    "envs.contract": ["BatchedEnv"],
    "envs.env_spec": ["AgentGroup", "EnvSpec"],
    "extensions.rnd": ["RND"],
    "learning.actor_critic": ["ActorCriticAlgorithm"],
    "learning.algorithm": ["Algorithm"],
    "learning.batch": ["Minibatch", "PolicyOutput", "TrainBatch"],
    "learning.extension": ["Extension"],
    "learning.gradient": ["GradientAlgorithm"],
    "learning.loss_algorithm": ["LossAlgorithm"],
    "objectives.advantages": ["gae"],
    "objectives.ranks": ["sum_over_ranks"],
    "plugins": ["Plugin"],
    "policies.network": ["ActorCritic", "Distribution", "Network"],
    "policies.policy": ["Policy"],
    "policies.stored": ["load"],
    "replay.buffer": ["ReplayBuffer", "ReplaySample"],
    "replay.flattening": ["agent_steps"],
    "replay.sequences": ["SequenceBuffer"],
    "replay.transitions": ["TransitionBuffer"],
    "runs.budget": ["Budget"],
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"voltrl.{module}"), name)
    raise AttributeError(f"module 'voltrl' has no attribute {name!r}")
