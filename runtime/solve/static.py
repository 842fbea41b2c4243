"""What does not change over the cardiac cycle: the time-averaged images, fold-over, and the level of the noise."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.fourier import TINY, resize_centred
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import PreparationConstants
from flowinfer.runtime.solve.calibration import is_regular
from flowinfer.runtime.solve.sense import Sense

NOISE_SAMPLES = 600
"""The noise is judged from at most this many samples of each readout position."""
REGULAR_UNFOLDING = {"pooled_steps": 30, "own_steps": 12, "own_damping": 0.01}
"""Under regular sampling, whatever of the folded body an unfinished solve leaves in the samples becomes a ghost."""


@dataclass(frozen=True)
class TileData:
    """The part of a scan that is solved in one piece."""

    samples: np.ndarray
    """``(N, C, X)``, on a scale where float32 squares neither overflow nor vanish."""
    sampling: Sampling
    maps: np.ndarray
    """``(C, Z, Y, X)``, with a root sum of squares of 1 or 0."""
    static: np.ndarray
    """``(V, Z, Y, X)``, the time-averaged images."""


def static_images(
    samples: np.ndarray, maps: np.ndarray, sampling: Sampling, constants: PreparationConstants
) -> np.ndarray:
    """Return the time-averaged image of each encoding, ``(V, Z, Y, X)``, on the grid of ``maps``.

    The maps' root sum of squares is at most 1. Where it is less, the image is damped more.
    """
    sense = Sense(maps, sampling.shape[2:])
    sums, counts = sampling.sum_over_frames(samples)

    def solve(sums: np.ndarray, counts: np.ndarray, start: np.ndarray, damping: float, steps: int) -> np.ndarray:
        # A weight of n / (n + 1) on the mean of n samples trusts repeated points more, yet keeps the scale even.
        back_projection = sense.combine(sums * (1 / (counts + 1))[..., None, None])
        return sense.solve(back_projection, counts / (counts + 1), start=start, damping=damping, steps=steps)

    nothing = np.zeros(maps.shape[1:], samples.dtype)
    pooled = solve(sums.sum(0), counts.sum(0), nothing, constants.pooled_damping, constants.pooled_steps)
    return np.stack(
        [solve(*own, pooled, constants.own_damping, constants.own_steps) for own in zip(sums, counts, strict=True)]
    )


def brightness(images: np.ndarray) -> float:
    """Return the magnitude of typical tissue. A mean that is weighted by magnitude does not depend on the air."""
    magnitude = np.abs(images)
    return float(np.square(magnitude).sum() / max(magnitude.sum(), TINY))


def noise_variance(samples: np.ndarray, sampling: Sampling) -> float:
    """Estimate the variance of one readout's noise from ``samples (N, C, X)``.

    At the edge of k-space the weaker combinations of coils hold next to no signal. This needs no noise scan, and so
    serves every source alike. With few coils and little noise it reads high, which training has seen.
    """
    count = min(NOISE_SAMPLES, 1 + len(samples) // 3)
    outer = np.argpartition(-sampling.radius, count - 1)[:count]
    values = (samples[outer] * np.sqrt(sampling.counts[outer])[:, None, None]).swapaxes(1, 2)
    values = values.reshape(-1, samples.shape[1])
    variances = np.linalg.eigvalsh((values.T @ values.conj()).astype(np.complex128) / len(values))
    # Dead coils, and combinations that compression has emptied, say nothing of the noise.
    variances = variances[variances > 1e-6 * variances[-1]]
    return float(variances[len(variances) // 4]) if len(variances) else 0.0


def tile_data(samples: np.ndarray, maps: np.ndarray, sampling: Sampling, constants: PreparationConstants) -> TileData:
    """Find a tile's static images. If ``maps`` reach beyond the field of view, take out the body that lies there.

    What folds over is nearly always static, so it can be fitted once. Only the part that the maps of the field of view
    cannot explain is taken out. That part would become ghosts, while the rest stays where any scanner shows it, and
    so nothing is ever taken from a vessel by mistake.
    """
    plane = sampling.shape[2:]
    if maps.shape[1:3] == plane:
        return TileData(samples, sampling, maps, static_images(samples, maps, sampling, constants))
    if is_regular(sampling):
        constants = constants.model_copy(update=REGULAR_UNFOLDING)
    static = static_images(samples, maps, sampling, constants)
    inner = np.ascontiguousarray(resize_centred(maps, plane, (1, 2)))
    wide, narrow = Sense(maps, plane), Sense(inner)
    explained = np.stack([narrow.combine(wide.expand(image)) for image in static])
    surplus = wide.forward(static[:, None], sampling) - narrow.forward(explained[:, None], sampling)
    return TileData(samples - surplus, sampling, inner, explained)
