"""What `voltrl.train` returns."""

import os
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

from voltrl.evaluation.measuring import TRAINED_ON
from voltrl.policies.policy import Policy
from voltrl.runs import comparing
from voltrl.settings import EnvSettings


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    dir: Path
    score: float | None
    """That of the last evaluation, whose episodes took no part in deciding when to stop."""
    policy: Policy = field(repr=False)
    env: EnvSettings = field(repr=False)
    """What it was trained on, which `voltrl.evaluate` plays unless it is given another."""

    def __post_init__(self) -> None:
        TRAINED_ON[self.policy] = self.env

    def __fspath__(self) -> str:
        return os.fspath(self.dir)

    def plot(self, *metrics: str) -> Any:
        """A Matplotlib figure with a row for each metric, or else for `eval/score`."""
        from voltrl.runs import curves

        rows = [
            (metric, comparing.group_runs(comparing.read_runs([self.dir], metric)))
            for metric in metrics or ["eval/score"]
        ]
        figure: Any = curves.figure_of(rows)
        figure.savefig(png := BytesIO(), format="png")
        # A notebook shows it by this, whether or not pyplot has been imported.
        figure._repr_png_ = png.getvalue
        return figure
