"""The competition's own protocol."""

from torch import Tensor

from voltrl.tasks.rice import Choice, Protocol


class Bilateral(Protocol):
    """Each region makes every other a promise and a request. An accepted offer binds both."""

    def stages(self) -> dict[str, Choice]:
        return {
            "proposal": Choice((self.regions, 2), self.levels),
            "evaluation": Choice((self.regions,), 2),
        }

    def terms(self) -> dict[str, tuple[int, ...]]:
        return {
            "minimum_mitigation_rate": (),
            "promised_mitigation_rate": (self.regions,),
            "requested_mitigation_rate": (self.regions,),
            "proposal_decisions": (self.regions,),
        }

    def negotiate(self, stage: str, chosen: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if stage == "proposal":
            promises, requests = self.fraction(chosen).movedim(3, 0).contiguous()
            return {"promised_mitigation_rate": promises, "requested_mitigation_rate": requests}
        accepts = chosen.contiguous().float()
        accepts.diagonal(dim1=1, dim2=2).zero_()
        promised = state["promised_mitigation_rate"] * accepts.mT
        granted = accepts * state["requested_mitigation_rate"].mT
        floor = promised.maximum(granted).amax(2)
        return {"proposal_decisions": accepts, "minimum_mitigation_rate": floor}

    def observe(self, state: dict[str, Tensor]) -> list[Tensor]:
        floor, *offers = (state[name] for name in self.terms())
        return [floor, *(side for pairs in offers for side in (pairs, pairs.mT))]

    def allowed(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"mitigation_rate": self.at_least(state["minimum_mitigation_rate"])}
