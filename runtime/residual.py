"""The check that a reconstruction explains the samples it was made from."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.fourier import TINY
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.sense import Sense

POOR_FIT = 0.5
"""A scan whose relative residual is higher gets a warning."""


@dataclass(frozen=True)
class Fit:
    """Sums of squares over a slab's samples."""

    data: float
    residual: float
    static_residual: float
    """Of the time-averaged image, which any reconstruction has to improve on, but for noise that it removes."""

    @classmethod
    def of(
        cls, images: np.ndarray, static: np.ndarray, samples: np.ndarray, maps: np.ndarray, sampling: Sampling
    ) -> "Fit":
        """``images`` is ``(V, T, X, Z, Y)`` and ``static`` ``(V, X, Z, Y)``; computed apart from any model."""
        sense = Sense(maps)
        with np.errstate(all="ignore"):  # Diverged images are the case to report.
            differences = [samples, *(samples - sense.forward(each, sampling) for each in (images, static[:, None]))]
            return cls(*(float(np.square(np.abs(each), dtype=np.float64).sum()) for each in differences))

    def scaled(self, factor: float) -> "Fit":
        """The fit of samples and images that are ``factor`` times as large."""
        return Fit(self.data * factor**2, self.residual * factor**2, self.static_residual * factor**2)

    @property
    def is_sound(self) -> bool:
        """False for NaN too."""
        return self.residual <= 2 * self.static_residual + 0.02 * self.data


def require_sound(fit: Fit, where: str) -> None:
    if not fit.is_sound:
        own, static = (np.sqrt(value / max(fit.data, TINY)) for value in (fit.residual, fit.static_residual))
        raise FlowError(
            f"the reconstruction does not explain the data {where} (residual {own:.2g}, against {static:.2g} for "
            "a still image), so there is no result; check the model and coil maps, or try --model cg-sense"
        )


def relative_residual(fits: list[Fit]) -> float:
    """``|A x - y| / |y|`` over a whole scan."""
    return float(np.sqrt(sum(fit.residual for fit in fits) / max(sum(fit.data for fit in fits), TINY)))
