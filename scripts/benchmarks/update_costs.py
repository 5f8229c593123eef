"""Print one rollout's costs under the tuned settings, with acting and learning on one thread each.

python scripts/benchmarks/update_costs.py ALGO ENV
"""

import pickle
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer

from voltrl.cli import main

WARM_UP, SECONDS = 8, 15
BYTES_PER_SECOND = 10e9 / 8


class Costs(Callback):
    def __init__(self) -> None:
        self.rows: list[tuple[float, ...]] = []

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        sent = getattr(batch, "of_all_ranks", None) or batch.groups
        self.bytes, self.steps = len(pickle.dumps(sent)), trainer.global_step
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        learning, steps = time.perf_counter() - self.began, trainer.global_step - self.steps
        self.rows.append((module.data.seconds["acting"], learning, self.bytes, steps))
        if sum(row[0] + row[1] for row in self.rows[WARM_UP:]) < SECONDS:
            return
        acting, learning, rollout, steps = map(fmean, zip(*self.rows[WARM_UP:], strict=True))  # type: ignore[assignment]
        weights = sum(tensor.nbytes for tensor in module.policy.state_dict().values())
        # A ring all-reduce sends each gradient about twice.
        wire = 2 * steps * sum(w.nbytes for w in module.parameters()) / BYTES_PER_SECOND
        print(
            f"acting {acting * 1000:.0f} ms, learning {learning * 1000:.1f} ms "
            f"in {steps:.1f} steps; weights {weights / 1e3:,.0f} kB, "
            f"rollout {rollout / 1e3:,.0f} kB; "
            f"one learner thread keeps up with {acting / learning:.1f} workers; "
            f"all-reduce at 10 Gb/s adds {wire / learning:.0%} to learning"
        )
        raise SystemExit


if __name__ == "__main__":
    algo, env = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        settings = f"algo={algo} env={env} workers=0 threads=1 total_steps=1000000000"
        settings += " eval.every_steps=1000000000 trainer.enable_progress_bar=false"
        probe = "trainer.callbacks=[{class_path:__main__.Costs}]"
        main(["train", *settings.split(), probe, f"run_dir='{folder}'"])
