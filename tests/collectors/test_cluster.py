"""Workers on Ray, whose nodes are all on this machine."""

import time

import pytest
import ray
from harness import QUICK, fit, steps_logged, tiny, train
from lightning.pytorch import Callback
from ray.cluster_utils import Cluster

from voltrl.settings import WorkerSettings
from voltrl.utils.workarounds import ray_on_loopback

SMALL_NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
# By default Ray takes 15 seconds to give a node up for dead.
HEAD = {"include_dashboard": False, "_system_config": {"health_check_period_ms": 500}}


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    # Ray would otherwise save a token of its own in the home folder.
    monkeypatch.setenv("RAY_AUTH_TOKEN", "local")


@pytest.fixture
def cluster():
    with ray_on_loopback():
        nodes = Cluster(head_node_args=SMALL_NODE | HEAD, initialize_head=True)
        try:
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


class ChangeNodes(Callback):
    """Takes the second node away, then brings a third, and ends the run once that is in use."""

    def __init__(self, cluster, caplog):
        self.cluster, self.caplog, self.hosts = cluster, caplog, []
        self.second = cluster.add_node(**SMALL_NODE)

    def on_train_batch_end(self, trainer, algorithm, outputs, batch, number):
        actors = ray._private.state.actors().values()
        hosts = {actor["Address"]["NodeID"] for actor in actors if actor["State"] == "ALIVE"}
        if hosts not in self.hosts[-1:]:
            self.hosts.append(hosts)
        if self.second in self.cluster.worker_nodes and number == 2:
            self.cluster.remove_node(self.second, allow_graceful=False)
        elif "replaced" in self.caplog.text and not self.cluster.worker_nodes:
            self.third = self.cluster.add_node(**SMALL_NODE)
        elif "moves" in self.caplog.text:
            trainer.should_stop = len(hosts) == 2
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_nodes_may_die_and_join_in_mid_run(cluster, caplog):
    changes = ChangeNodes(cluster, caplog)
    data = {"backend": "ray", "worker": WorkerSettings(ray_address=cluster.address)}
    run = fit(tiny("Stayer"), 300, algo={"lr": 0.01}, workers=2, data=data, callbacks=[changes])
    head, second, third = (
        node.node_id for node in (cluster.head_node, changes.second, changes.third)
    )
    assert changes.hosts[0] == {head, second}
    assert {head} in changes.hosts
    assert changes.hosts[-1] == {head, third}
    # Ray may send the first replacement to the dead node, before it has noticed.
    assert caplog.text.count("It is replaced") in (1, 2)
    assert {rollout.env_steps for rollout in run.rollouts} == {128}
    assert run.score == 4


@pytest.mark.slow
def test_a_search_runs_on_a_local_ray_that_ends_with_it():
    search = ("algo=es", "env=cartpole", "algo.batch_size=8", "eval.episodes=2", "rollout.steps=32")
    run = train(*search, "backend=ray", "workers=1", "total_steps=2048")
    assert steps_logged(run)[-1] == 2048
    assert not ray.is_initialized()


@pytest.mark.parametrize("setting", ["backend=ray", "worker.ray_address=auto"])
def test_ray_without_workers_and_an_address_without_ray_are_refused(setting, capsys):
    with pytest.raises(SystemExit):
        train(*QUICK, setting)
    assert "backend=ray" in capsys.readouterr().err
