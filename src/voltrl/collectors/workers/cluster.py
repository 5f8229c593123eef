"""Workers as Ray actors."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from voltrl.collectors.workers.pool import Backend, WorkerHandle
from voltrl.collectors.workers.worker import RolloutWorker, Weights
from voltrl.utils.errors import SetupError, missing_extra

try:
    import ray
    from ray.util.placement_group import PlacementGroup, placement_group_table
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ModuleNotFoundError as error:
    raise missing_extra("backend=ray", "ray") from error

_SECONDS_TO_BE_PLACED = 1
_SECONDS_BETWEEN_LOOKS = 1.0


@contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """For starting a Ray that listens on loopback alone, and calls nobody."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, quiet),
        # The same variable, as this process read it on import. Ray's default is every interface.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and the statistics off, this process's only act is to ask three
        # clouds' metadata services where it is running. Ray has no setting against that.
        patch("ray._private.node.Node.start_api_server", _no_api_server),
    ):
        yield


def _no_api_server(node: Any, **_: Any) -> None:
    node._webui_url = ""


class Cluster(Backend):
    """The Ray that the caller has joined; or that at `address`; or a new one with so many cores."""

    def __init__(self, address: str | None, cores: int) -> None:
        self._own = not ray.is_initialized()
        if self._own and address in (None, "local"):
            with keeping_to_this_machine():
                ray.init(
                    "local",
                    num_cpus=cores,
                    num_gpus=0,
                    include_dashboard=False,
                    logging_level=logging.WARNING,
                )
        elif self._own:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise SetupError(
                    f"No Ray answers at worker.ray_address={address}: {error}\n"
                    "Start it with `ray start --head`, and give the address that it prints."
                ) from error
        self.cores = int(ray.cluster_resources().get("CPU", 0))

    def launch(self) -> "RayWorker":
        core = ray.util.placement_group([{"CPU": 1}])
        return RayWorker(core, placed=core.wait(_SECONDS_TO_BE_PLACED))

    def share(self, weights: Weights) -> Any:
        return ray.put(weights)

    def close(self) -> None:
        if self._own:
            ray.shutdown()


class RayWorker(WorkerHandle):
    """It shares a core with other workers until the `core` that it has asked for is `placed`."""

    def __init__(self, core: PlacementGroup, placed: bool) -> None:
        self._core: PlacementGroup | None = core
        self._placed, self._looked_at = placed, time.monotonic()
        where = PlacementGroupSchedulingStrategy(core) if placed else "SPREAD"
        actor = _Actor.options(num_cpus=int(placed), scheduling_strategy=where)  # type: ignore[attr-defined]
        self._actor = actor.remote([str(Path(entry).absolute()) for entry in sys.path], Path.cwd())

    def call(self, *arguments: Any) -> Future[Any]:
        return self._actor.call.remote(*arguments).future()

    def moved(self) -> "RayWorker | None":
        if self._placed or time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked_at = time.monotonic()
        if self._core is None or placement_group_table(self._core)["state"] != "CREATED":
            return None
        core, self._core = self._core, None
        return RayWorker(core, placed=True)

    def kill(self) -> None:
        ray.kill(self._actor)
        if self._core is not None:
            ray.util.remove_placement_group(self._core)
            self._core = None


@ray.remote
class _Actor(RolloutWorker):
    def __init__(self, import_paths: list[str], folder: Path) -> None:
        """The user's modules and files are found where the learner finds them."""
        sys.path += [entry for entry in import_paths if entry not in sys.path]
        if folder.is_dir():
            os.chdir(folder)
        RolloutWorker.__init__(self)
