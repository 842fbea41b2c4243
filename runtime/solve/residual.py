"""The check that a reconstruction explains the samples it was made from."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.solve.sense import Sense

POOR_FIT = 0.5
"""A scan whose relative residual is higher gets a warning."""


@dataclass(frozen=True)
class Fit:
    """Sums of squares over a slab's samples."""

    data: float
    residual: float
    allowed: float
    """The largest residual of a sound reconstruction."""

    @classmethod
    def of(
        cls, images: np.ndarray, static: np.ndarray, samples: np.ndarray, maps: np.ndarray, sampling: Sampling
    ) -> "Fit":
        """Compare ``images (V, T, X, Z, Y)`` with the still images ``static (V, X, Z, Y)``, apart from any model."""
        sense = Sense(maps)
        with np.errstate(all="ignore"):  # Diverged images are the case to report.
            differences = [samples, *(samples - sense.forward(each, sampling) for each in (images, static[:, None]))]
            data, residual, still = (float(np.square(np.abs(each), dtype=np.float64).sum()) for each in differences)
        # The still images absorb one equation's noise for each of their unknowns, which a denoising model does not.
        coils, voxels = maps.shape[1], sampling.shape[2] * sampling.shape[3]
        unknowns = np.minimum(coils * sampling.mask.any(1).sum((1, 2)), voxels).sum()
        spare_share = max(1 - float(unknowns) / (coils * len(sampling.index)), 0.01)
        return cls(data, residual, min(2 * still / spare_share + 0.02 * data, 1.2 * data))

    def scaled(self, factor: float) -> "Fit":
        """The fit of samples and images that are ``factor`` times as large."""
        return Fit(self.data * factor**2, self.residual * factor**2, self.allowed * factor**2)

    @property
    def is_sound(self) -> bool:
        """False for NaN too."""
        return self.residual <= self.allowed


def require_sound(fit: Fit, where: str) -> None:
    if not fit.is_sound:
        own, allowed = (np.sqrt(value / max(fit.data, TINY)) for value in (fit.residual, fit.allowed))
        raise FlowError(
            f"the reconstruction does not explain the data {where} (residual {own:.2g}, limit {allowed:.2g}), so "
            "there is no result; check the scan for spikes, the model and the coil maps, or try --model cg-sense"
        )


def relative_residual(fits: list[Fit]) -> float:
    """``|A x - y| / |y|`` over a whole scan."""
    return float(np.sqrt(sum(fit.residual for fit in fits) / max(sum(fit.data for fit in fits), TINY)))
