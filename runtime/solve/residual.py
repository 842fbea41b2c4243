"""The check that a reconstruction explains the samples it was made from."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import TileData

POOR_FIT = 0.5
"""A scan whose relative residual is higher gets a warning."""
STILL_ALLOWANCE = 2
DATA_ALLOWANCE = 0.02
"""A squared residual may be so many times that of the still images, plus this share of the data's energy."""
MAX_DATA_SHARE = 1.2
"""It may never be more than this share of the data's energy, which is about what an empty image leaves."""
MIN_SPARE_SHARE = 0.01


@dataclass(frozen=True)
class Fit:
    """Sums of squares over a tile's samples."""

    data: float
    residual: float
    allowed: float
    """The largest residual of a sound reconstruction."""

    @classmethod
    def of(cls, images: np.ndarray, tile: TileData) -> "Fit":
        """Compare ``images (V, T, Z, Y, X)`` with the tile's still images, apart from any model."""
        sense, samples, sampling = Sense(tile.maps), tile.samples, tile.sampling
        with np.errstate(all="ignore"):  # Diverged images are the case to report.
            differences = [
                samples,
                *(samples - sense.forward(each, sampling) for each in (images, tile.static[:, None])),
            ]
            data, residual, still = (float(np.square(np.abs(each)).sum(dtype=np.float64)) for each in differences)
        # The still images absorb one equation's noise for each of their unknowns, which a denoising model does not.
        coils, voxels = len(tile.maps), sampling.shape[2] * sampling.shape[3]
        unknowns = np.minimum(coils * sampling.mask.any(1).sum((1, 2)), voxels).sum()
        spare_share = max(1 - float(unknowns) / (coils * len(samples)), MIN_SPARE_SHARE)
        allowed = STILL_ALLOWANCE * still / spare_share + DATA_ALLOWANCE * data
        return cls(data, residual, min(allowed, MAX_DATA_SHARE * data))

    def scaled(self, factor: float) -> "Fit":
        """Return the fit of samples and images that are ``factor`` times as large."""
        return Fit(self.data * factor**2, self.residual * factor**2, self.allowed * factor**2)

    @property
    def is_sound(self) -> bool:
        """This is False for NaN too."""
        return self.residual <= self.allowed


def require_sound(fit: Fit, where: str) -> None:
    if not fit.is_sound:
        own, allowed = (np.sqrt(value / max(fit.data, TINY)) for value in (fit.residual, fit.allowed))
        raise FlowError(
            f"the reconstruction does not explain the data {where} (residual {own:.2g}, limit {allowed:.2g}), so "
            "there is no result; check the model and the coil maps, or try --model cg-sense"
        )


def relative_residual(fits: list[Fit]) -> float:
    """Return ``|A x - y| / |y|`` over a whole scan."""
    return float(np.sqrt(sum(fit.residual for fit in fits) / max(sum(fit.data for fit in fits), TINY)))
