"""An encoder that the user wrote."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from voltrl.policies.repeated import Repeated
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.classes import import_class
from voltrl.settings.memory import Need, out_of_memory, require_memory

# Enough for dropout to show.
_PROBE_ROWS = 32
_WORTH_CHECKING = 10**7


class OwnEncoder(nn.Module):
    """Makes it as `cls(shapes, **encoder_kwargs)`, and calls it with one tensor for each shape.

    Those are normalised vectors [rows, size], and images [rows, channels, height, width].
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], settings: PolicySettings) -> None:
        super().__init__()
        self._count = len(shapes)
        kind = import_class(settings.encoder, nn.Module)
        shown = [(shape[-1], *shape[:-1]) for shape in shapes]
        generator = torch.Generator().manual_seed(0)
        probe = [torch.rand(_PROBE_ROWS, *shape, generator=generator) for shape in shapes]
        culprit = f"policy.encoder={settings.encoder} with policy.encoder_kwargs"

        def require_room(_: nn.Module, __: str, weight: nn.Parameter) -> None:
            # A layer registers a weight before it writes to it, which is when the memory is taken.
            if not is_lazy(weight) and weight.nbytes > _WORTH_CHECKING:
                require_memory(Need(weight.nbytes, {culprit: 1}))

        try:
            with register_module_parameter_registration_hook(require_room):
                self.network = kind(shown, **settings.encoder_kwargs)
            with torch.no_grad():
                found, again = (self([rows.clone() for rows in probe]) for _ in range(2))
        except (TypeError, RuntimeError) as error:
            raise out_of_memory(error, "policy.encoder_kwargs") or SetupError(
                f"policy.encoder={settings.encoder}: {error}\nIt is made as cls(shapes, "
                f"**policy.encoder_kwargs) with shapes={shown}, and called with a batch of each."
            ) from error
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != _PROBE_ROWS:
            raise SetupError(f"policy.encoder={settings.encoder} must give [rows, features].")
        batch_norm = any(isinstance(layer, _BatchNorm) for layer in self.network.modules())
        if batch_norm or not found.allclose(again, equal_nan=True):
            raise SetupError(
                f"With the {'batch norm' if batch_norm else 'dropout or noise'} in "
                f"{settings.encoder}, acting and learning would disagree about an action's "
                "probability. Set dropout to 0, and use LayerNorm."
            )
        self.features = found.shape[1]

    def forward(self, inputs: Sequence[Tensor | Repeated]) -> Tensor:
        whole = (x.table[x.index] if isinstance(x, Repeated) else x for x in inputs[: self._count])
        return self.network(*(rows.movedim(-1, 1) for rows in whole))
