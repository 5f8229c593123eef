"""Print how fast `voltrl train` goes on one thread, once it has made its first gradient steps.

python scripts/benchmarks/train_speed.py TIMED_STEPS SETTING...
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

import psutil
from lightning.pytorch import Callback, Trainer

from voltrl.cli import main

_UNTIMED_ROLLOUTS = 2
_QUIET = "workers=0 threads=1 total_steps=1000000000 eval.every_steps=1000000000 eval.episodes=1 "
_QUIET += "eval.at_start=false eval.max_episode_steps=10 trainer.enable_progress_bar=false"
marks: list[dict[str, float]] = []


class Clock(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not trainer.global_step:
            return
        counts = {"steps": module.progress.env_steps, "gradient_steps": trainer.global_step}
        # The children's time is the compiler's.
        clocks = {"seconds": time.process_time(), "all_seconds": sum(os.times()[:4])}
        marks.append(counts | clocks | {"bytes": psutil.Process().memory_info().rss})
        timed = marks[_UNTIMED_ROLLOUTS:]
        if timed and timed[-1]["steps"] - timed[0]["steps"] >= int(sys.argv[1]):
            trainer.should_stop = True


def rate(part: list[dict[str, float]], count: str = "steps") -> float:
    return (part[-1][count] - part[0][count]) / (part[-1]["seconds"] - part[0]["seconds"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        clock = "trainer.callbacks=[{class_path:__main__.Clock}]"
        main(["train", *_QUIET.split(), *sys.argv[2:], clock, f"run_dir='{folder}'"])
    timed = marks[_UNTIMED_ROLLOUTS:]
    tenth = max(2, len(timed) // 10)
    found = {
        "steps_per_second": rate(timed),
        "gradient_steps_per_second": rate(timed, "gradient_steps"),
        "seconds_to_start": timed[0]["all_seconds"],
        "slowing": rate(timed[:tenth]) / rate(timed[-tenth:]),
        "growth": timed[-1]["bytes"] / timed[tenth - 1]["bytes"],
    }
    print(json.dumps(found))
