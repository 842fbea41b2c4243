"""One training example."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

IN_VESSEL = 0.4


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]
    """Those of the model contract, for one tile."""
    target: Tensor
    """Complex ``(V, T, X, Z, Y)``, in the model's units."""
    vessels: Tensor
    """``(X, Z, Y)``, the share of each voxel that is flowing blood."""
    venc_cm_s: Tensor
    """One for all directions, or one each."""
    withheld: dict[str, Tensor]
    """For self-supervision, which has no target: like ``inputs``, with the samples that the model must predict."""

    @property
    def roi(self) -> Tensor:
        """``(X, Z, Y)``: 1 in vessels and 0 elsewhere."""
        return (self.vessels > IN_VESSEL).float()

    def to(self, device: torch.device) -> "Example":
        def moved(value: Tensor | dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
            return value.to(device) if isinstance(value, Tensor) else {key: value[key].to(device) for key in value}

        return replace(self, **{name: moved(value) for name, value in vars(self).items()})  # type: ignore[arg-type]
