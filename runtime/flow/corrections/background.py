"""The smooth phase that eddy currents add, fitted to static tissue (Walker et al., JMRI 1993).

Phases are those of the encodings against the first.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

MIN_FRAMES = 3
"""A second difference over time needs three frames."""
MIN_VOXELS = 100
MIN_SHARE = 0.03
"""Static tissue must fill this share of the image."""
MIN_SPAN = 0.35
"""It must span this share of the field of view along two axes. Steady flow in a lone tube is static too, but narrow."""
MAX_OFFSET = 0.25
"""An offset whose median or range over static tissue is above this share of the VENC is taken for steady flow."""
MAX_LEVERAGE = 8.0
"""Wherever there is signal, the fit may be at most this many times less certain than within static tissue."""
MIN_POINTS_PER_TERM = 20
SAMPLE_SIZE = 10_000
"""The fit uses between one and two times this many voxels."""
STILL_RAD = 0.02
"""A phase that varies by less than this is static, however clean the scan is."""
MAX_VARIANCE_RAD2 = 0.25
"""A phase that varies by more than this is of no use to the fit, even if only noise moves it."""
TRIALS, TRIAL_VOXELS = 60, 10
"""So many planes, each through so many random voxels, compete to start the fit."""
BIWEIGHT_ROUNDS = 12
BIWEIGHT_CUTOFF = 7
"""In median absolute errors, this is Tukey's usual 4.685 standard deviations."""


@dataclass(frozen=True)
class Background:
    offset_rad: np.ndarray
    """``(V - 1, Z, Y, X)``."""
    order: int


def static_tissue(phases_rad: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the voxels ``(Z, Y, X)`` whose ``phases_rad (V - 1, T, Z, Y, X)`` vary little, and only as noise does."""
    if phases_rad.shape[1] < MIN_FRAMES or not signal.any():
        return np.zeros_like(signal)
    variance, roughness = np.zeros((2, *signal.shape), np.float32)
    for phase in phases_rad:
        variance += phase.var(0)
        # For white noise, second differences have 6 times the variance.
        roughness += np.square(np.diff(phase, 2, axis=0)).mean(0) / 6
    is_quiet = variance <= max(np.median(variance[signal]), STILL_RAD**2)
    is_like_noise = variance <= 2 * roughness + len(phases_rad) * STILL_RAD**2
    return signal & is_quiet & is_like_noise & (variance < MAX_VARIANCE_RAD2)


def fit_background(mean_rad: np.ndarray, static: np.ndarray, signal: np.ndarray, order: int) -> Background | str:
    """Fit the time-averaged ``mean_rad (V - 1, Z, Y, X)``, or return the reason why no fit is safe.

    The order is lowered where the static tissue would not pin the polynomial down.
    """
    rng = np.random.default_rng(0)
    if static.sum() < max(MIN_VOXELS, MIN_SHARE * static.size):
        return f"only {static.sum()} voxels of static tissue were found"
    points, everywhere = (_sample(mask, rng) for mask in (static, signal))
    low, high = np.percentile(points, (2, 98), axis=1)
    sizes = np.array(static.shape)
    is_spanned = (sizes > 1) & ((high - low + 1) / sizes > MIN_SPAN)
    if is_spanned.sum() < 2:
        return "the static tissue lies in too small a part of the field of view"
    while order > 0 and not _is_determined(points, everywhere, static.shape, order):
        order -= 1
    powers = _powers(static.shape, order)
    design, values = _design(points, static.shape, powers), mean_rad[:, *points].astype(np.float64)
    linear_terms = sum(sum(power) <= 1 for power in powers)
    weights = [_robust_fit(design, each, linear_terms, rng) for each in values]
    low, middle, high = np.percentile(weights @ design.T, (5, 50, 95), axis=1)
    if max(np.abs(middle).max(), (high - low).max() / 2) > MAX_OFFSET * np.pi:
        return f"what seems static has over {MAX_OFFSET:.0%} of the VENC, and may be steady flow"

    table = np.zeros((len(values), *[order + 1] * 3))
    table[:, *np.transpose(powers)] = weights
    z, y, x = (np.vander(_centred(np.arange(size), size), order + 1, increasing=True) for size in static.shape)
    return Background(np.einsum("vabc,za,yb,xc->vzyx", table, z, y, x, optimize=True).astype(np.float32), order)


def _sample(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices ``(3, n)`` of some voxels of ``mask``."""
    # The share moves in powers of two, so that a small change of the mask changes few of the voxels.
    share = SAMPLE_SIZE / 2 ** int(np.log2(mask.sum()))
    return np.array(np.nonzero(mask & (rng.random(mask.shape, np.float32) < share)))


def _centred(index: np.ndarray, size: int) -> np.ndarray:
    return (2 * index + 1) / size - 1


def _powers(shape: tuple[int, ...], order: int) -> list[tuple[int, ...]]:
    """Return each term's powers of z, y and x, lowest order first. An axis of n voxels takes only powers below n."""
    return sorted(
        (each for each in product(*(range(min(size, order + 1)) for size in shape)) if sum(each) <= order), key=sum
    )


def _design(points: np.ndarray, shape: tuple[int, ...], powers: list[tuple[int, ...]]) -> np.ndarray:
    z, y, x = map(_centred, points, shape)
    return np.stack([z**a * y**b * x**c for a, b, c in powers], 1)


def _is_determined(points: np.ndarray, everywhere: np.ndarray, shape: tuple[int, ...], order: int) -> bool:
    powers = _powers(shape, order)
    known, wanted = _design(points, shape, powers), _design(everywhere, shape, powers)
    inverse = np.linalg.inv(known.T @ known / len(known) + 1e-9 * np.eye(len(powers)))
    leverage = np.percentile(((wanted @ inverse) * wanted).sum(1), 99) / len(powers)
    return len(known) >= MIN_POINTS_PER_TERM * len(powers) and leverage <= MAX_LEVERAGE**2


def _robust_fit(design: np.ndarray, values: np.ndarray, linear_terms: int, rng: np.random.Generator) -> np.ndarray:
    """Fit with Tukey's biweight, started from the plane of least median error (Rousseeuw, JASA 1984).

    Veins and folded-in tissue pass as static, and that start keeps the fit clear of them.
    """
    linear, draws = design[:, :linear_terms], rng.integers(len(values), size=(TRIALS, TRIAL_VOXELS))
    errors = np.abs((np.linalg.pinv(linear[draws]) @ values[draws, None])[..., 0] @ linear.T - values)
    # Every eighth voxel is enough to rank the planes.
    error = errors[np.median(errors[:, ::8], 1).argmin()]
    for _ in range(BIWEIGHT_ROUNDS):
        trust = np.maximum(1 - (error / max(BIWEIGHT_CUTOFF * np.median(error), 1e-4)) ** 2, 0) ** 2
        weighted = design.T * trust
        weights = np.linalg.lstsq(weighted @ design, weighted @ values, rcond=1e-10)[0]
        error = np.abs(design @ weights - values)
    return weights
