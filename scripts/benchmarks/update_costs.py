"""Print one rollout's costs under the tuned settings, with acting and learning on one thread each.

python scripts/benchmarks/update_costs.py ALGO ENV
"""

import json
import pickle
import sys
import tempfile
import time
from statistics import fmean, median
from typing import Any

from lightning.pytorch import Callback, Trainer

from voltrl.cli import main

WARM_UP, SECONDS = 8, 15
found: dict[str, float] = {}


class Costs(Callback):
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        sent = getattr(batch, "of_all_ranks", None) or batch.groups
        self.bytes, self.steps = len(pickle.dumps(sent)), trainer.global_step
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.rows.append(
            {
                "acting": module.data.seconds["acting"],
                "learning": time.perf_counter() - self.began,
                "steps": trainer.global_step - self.steps,
                "rollout_bytes": self.bytes,
            }
        )
        seconds = [row["acting"] + row["learning"] for row in self.rows]
        # Longer ones include a simulator's loading or compiling.
        longest = 3 * median(seconds)
        steady = [n for n in range(WARM_UP, len(seconds)) if seconds[n] < longest]
        if len(steady) < WARM_UP or sum(seconds[n] for n in steady) < SECONDS:
            return
        usual = {name: fmean(self.rows[n][name] for n in steady) for name in self.rows[0]}
        totals = {
            "weight_bytes": sum(tensor.nbytes for tensor in module.policy.state_dict().values()),
            "gradient_bytes": sum(weight.nbytes for weight in module.parameters()),
        }
        found.update(usual | totals)
        trainer.should_stop = True


if __name__ == "__main__":
    algo, env = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        settings = f"algo={algo} env={env} workers=0 threads=1 total_steps=1000000000"
        settings += " eval.every_steps=1000000000 trainer.enable_progress_bar=false"
        settings += " compile=false"
        probe = "trainer.callbacks=[{class_path:__main__.Costs}]"
        main(["train", *settings.split(), probe, f"run_dir='{folder}'"])
    print(json.dumps(found))
