"""An encoder that the user wrote."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from voltrl.policies.repeated import Repeated
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.classes import import_class


class OwnEncoder(nn.Module):
    """Makes it as `cls(shapes, **encoder_kwargs)`, and calls it with one tensor for each shape.

    Those are normalised vectors [rows, size], and images [rows, channels, height, width].
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], settings: PolicySettings) -> None:
        super().__init__()
        self._count = len(shapes)
        kind = import_class(settings.encoder, nn.Module)
        shown = [(shape[-1], *shape[:-1]) for shape in shapes]
        try:
            self.network = kind(shown, **settings.encoder_kwargs)
            with torch.no_grad():
                found = self([torch.zeros(2, *shape) for shape in shapes])
        except (TypeError, RuntimeError) as error:
            raise SetupError(
                f"policy.encoder={settings.encoder}: {error}\nIt is made as cls(shapes, "
                f"**policy.encoder_kwargs) with shapes={shown}, and called with a batch of each."
            ) from error
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != 2:
            raise SetupError(f"policy.encoder={settings.encoder} must give [rows, features].")
        for layer in self.network.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) or _drops_out(layer):
                raise SetupError(
                    f"With {type(layer).__name__} in {settings.encoder}, acting and learning would "
                    "disagree about an action's probability. Set dropout to 0, and use LayerNorm."
                )
        self.features = found.shape[1]

    def forward(self, inputs: Sequence[Tensor | Repeated]) -> Tensor:
        whole = (x.table[x.index] if isinstance(x, Repeated) else x for x in inputs[: self._count])
        return self.network(*(rows.movedim(-1, 1) for rows in whole))


def _drops_out(layer: nn.Module) -> bool:
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    return isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
