"""Workers as Ray actors."""

import logging
import os
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from voltrl.collectors.workers.pool import Backend, WorkerHandle
from voltrl.collectors.workers.worker import RolloutWorker, Weights
from voltrl.utils.errors import SetupError, missing_extra
from voltrl.utils.workarounds import ray_on_loopback

try:
    import ray
    from ray.util.placement_group import PlacementGroup, placement_group_table
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ModuleNotFoundError as error:
    raise missing_extra("backend=ray", "ray") from error

_SECONDS_TO_BE_PLACED = 1
_SECONDS_BETWEEN_LOOKS = 1.0


class Cluster(Backend):
    """Uses the Ray that the caller has joined, or the one at `address`, or starts a local one."""

    def __init__(self, address: str | None, cores: int) -> None:
        self._own = not ray.is_initialized()
        if self._own and address in (None, "local"):
            with ray_on_loopback():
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
    """A Ray actor. It shares a core with other workers until its own `core` has been `placed`."""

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
        """Take the learner's import paths and folder, to find the user's modules and files."""
        sys.path += [entry for entry in import_paths if entry not in sys.path]
        if folder.is_dir():
            os.chdir(folder)
        RolloutWorker.__init__(self)
