"""Climate clubs, as an example to copy."""

from torch import Tensor

from voltrl.tasks.rice import Choice, Protocol


class Club(Protocol):
    """There is a club for each level of mitigation, and a region joins one for a period.

    Members mitigate at least that much, and tax goods from a lower club by at least the gap.
    """

    def stages(self) -> dict[str, Choice]:
        return {"joining": Choice((), self.levels)}

    def terms(self) -> dict[str, tuple[int, ...]]:
        return {"minimum_mitigation_rate": ()}

    def negotiate(self, stage: str, chosen: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"minimum_mitigation_rate": self.fraction(chosen)}

    def observe(self, state: dict[str, Tensor]) -> list[Tensor]:
        club = state["minimum_mitigation_rate"]
        return [club, club[:, None, :].expand(-1, self.regions, -1)]

    def allowed(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        club = state["minimum_mitigation_rate"]
        gap = club[:, :, None] - club[:, None, :]
        return {"mitigation_rate": self.at_least(club), "tariffs": self.at_least(gap)}
