"""The smooth phase that eddy currents add, fitted to static tissue. Phases are those of encodings against the first."""

from dataclasses import dataclass
from itertools import product

import numpy as np

MIN_FRAMES = 3
MIN_VOXELS = 100
MIN_SHARE = 0.03
"""Of the image's voxels."""
MIN_SPAN = 0.35
"""Of the field of view, along two axes. Steady flow in a lone tube is static too, but narrow."""
MAX_OFFSET = 0.25
"""Of the VENC, for the offset's median and for its range over static tissue. More is steady flow."""
MAX_LEVERAGE = 8.0
"""How much less certain than within static tissue, in deviations, the fit may be anywhere that has signal."""
SAMPLE_SIZE = 10_000
TRIALS = 60
STILL_RAD = 0.02


@dataclass(frozen=True)
class Background:
    offset_rad: np.ndarray
    """``(V - 1, Z, Y, X)``."""
    order: int


def static_tissue(phases_rad: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Voxels ``(Z, Y, X)`` whose ``phases_rad (V - 1, T, Z, Y, X)`` vary little, and only as noise does."""
    if phases_rad.shape[1] < MIN_FRAMES or not signal.any():
        return np.zeros_like(signal)
    variance, roughness = np.zeros((2, *signal.shape), np.float32)
    for phase in phases_rad:
        variance += phase.var(0)
        roughness += np.square(np.diff(phase, 2, axis=0)).mean(0) / 6
    is_quiet = variance <= max(np.median(variance[signal]), STILL_RAD**2)
    return signal & is_quiet & (variance <= 2 * roughness + len(phases_rad) * STILL_RAD**2) & (variance < 0.25)


def fit_background(mean_rad: np.ndarray, static: np.ndarray, signal: np.ndarray, order: int) -> Background | str:
    """From the time-averaged ``mean_rad (V - 1, Z, Y, X)``; or the reason why no fit is safe.

    The order is lowered where the static tissue would not pin the polynomial down.
    """
    rng = np.random.default_rng(0)
    if static.sum() < max(MIN_VOXELS, MIN_SHARE * static.size):
        return f"only {static.sum()} voxels of static tissue were found"
    points, everywhere = (_sample(mask, rng) for mask in (static, signal))
    low, high = np.percentile(points, (2, 98), axis=1)
    if np.sum((high - low + 1) / static.shape > np.where(np.array(static.shape) > 1, MIN_SPAN, 1)) < 2:
        return "the static tissue lies in too small a part of the field of view"
    order = next((each for each in range(order, 0, -1) if _is_determined(points, everywhere, static.shape, each)), 0)
    powers = _powers(static.shape, order)
    design, values = _design(points, static.shape, powers), mean_rad[(slice(None), *points)].astype(np.float64)
    weights = [_robust_fit(design, each, sum(sum(power) <= 1 for power in powers), rng) for each in values]
    low, middle, high = np.percentile(weights @ design.T, (5, 50, 95), axis=1)
    if max(np.abs(middle).max(), (high - low).max() / 2) > MAX_OFFSET * np.pi:
        return f"what seems static has over {MAX_OFFSET:.0%} of the VENC, and may be steady flow"

    table = np.zeros((len(values), *[order + 1] * 3))
    table[(slice(None), *np.transpose(powers))] = weights
    z, y, x = (np.vander(_centred(np.arange(size), size), order + 1, increasing=True) for size in static.shape)
    return Background(np.einsum("vabc,za,yb,xc->vzyx", table, z, y, x, optimize=True).astype(np.float32), order)


def _sample(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(3, n)`` indices. Small changes of the mask change few of them."""
    return np.array(
        np.nonzero(mask & (rng.random(mask.shape, np.float32) < SAMPLE_SIZE / 2 ** int(np.log2(mask.sum()))))
    )


def _centred(index: np.ndarray, size: int) -> np.ndarray:
    return (2 * index + 1) / size - 1


def _powers(shape: tuple[int, ...], order: int) -> list[tuple[int, ...]]:
    """Lowest order first. An axis of n voxels takes no power from n on."""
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
    return len(known) >= 20 * len(powers) and leverage <= MAX_LEVERAGE**2


def _robust_fit(design: np.ndarray, values: np.ndarray, linear_terms: int, rng: np.random.Generator) -> np.ndarray:
    """Veins and folded-in tissue pass as static. The plane of least median error starts a biweight clear of them."""
    linear, draws = design[:, :linear_terms], rng.integers(len(values), size=(TRIALS, 10))
    errors = np.abs((np.linalg.pinv(linear[draws]) @ values[draws, None])[..., 0] @ linear.T - values)
    error = errors[np.median(errors[:, ::8], 1).argmin()]
    for _ in range(12):
        trust = np.maximum(1 - (error / max(7 * np.median(error), 1e-4)) ** 2, 0) ** 2
        weighted = design.T * trust
        weights = np.linalg.lstsq(weighted @ design, weighted @ values, rcond=1e-10)[0]
        error = np.abs(design @ weights - values)
    return weights
