"""Polynomials over an image, and their robust fit to phases. Points are voxel indices ``(3, n)`` along Z, Y and X."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from flowinfer.runtime.flow.corrections.unwrapping import wrapped

MAX_LEVERAGE = 8.0
"""Wherever it is used, a fit may be at most this many times less certain than at the points that it was fitted to."""
PRECISE_RAD, SIGNIFICANT = 0.003 * np.pi, 16
"""An order whose standard error anywhere passes the first of these must lower chi-squared by the second."""
MIN_POINTS_PER_TERM = 20
BIWEIGHT_ROUNDS = 6


@dataclass(frozen=True)
class Polynomials:
    """All polynomials up to ``order`` over an image of ``shape (Z, Y, X)``. Their weights are ``(terms, V - 1)``."""

    shape: tuple[int, ...]
    order: int

    @property
    def powers(self) -> list[tuple[int, ...]]:
        """Each term's powers of z, y and x. An axis of n voxels takes only powers below n."""
        every = product(*(range(min(size, self.order + 1)) for size in self.shape))
        return [each for each in every if sum(each) <= self.order]

    def design(self, points: np.ndarray) -> np.ndarray:
        """Return the terms' values ``(n, terms)``."""
        z, y, x = map(_centred, points, self.shape)
        return np.stack([z**a * y**b * x**c for a, b, c in self.powers], 1)

    def image(self, weights: np.ndarray) -> np.ndarray:
        """Return the values ``(V - 1, Z, Y, X)``."""
        table = np.zeros((*[self.order + 1] * 3, weights.shape[1]))
        table[*np.transpose(self.powers)] = weights
        z, y, x = (np.vander(_centred(np.arange(size), size), self.order + 1, increasing=True) for size in self.shape)
        return np.einsum("abcv,za,yb,xc->vzyx", table, z, y, x, optimize=True).astype(np.float32)

    def pinned_down(self, known: np.ndarray, wanted: np.ndarray, values_rad: np.ndarray) -> "Polynomials":
        """Lower the order until ``values_rad (n, V - 1)`` at the points ``known`` settle those at ``wanted``."""
        if self.order == 0:
            return self
        lower = Polynomials(self.shape, self.order - 1)
        terms, given, asked = len(self.powers), self.design(known), self.design(wanted)
        if len(given) >= MIN_POINTS_PER_TERM * terms:
            inverse = np.linalg.inv(given.T @ given / len(given) + 1e-9 * np.eye(terms))
            leverage = np.percentile(((asked @ inverse) * asked).sum(1), 99)
            variance, lower_variance = (each._variance_left(known, values_rad) for each in (self, lower))
            is_precise = leverage * variance.max() / len(given) < PRECISE_RAD**2
            is_needed = ((lower_variance - variance) * len(given) > SIGNIFICANT * variance).any()
            if leverage <= terms * MAX_LEVERAGE**2 and (is_precise or is_needed):
                return self
        return lower.pinned_down(known, wanted, values_rad)

    def _variance_left(self, points: np.ndarray, values_rad: np.ndarray) -> np.ndarray:
        design = self.design(points)
        return np.square(design @ np.linalg.lstsq(design, values_rad)[0] - values_rad).mean(0)


def _centred(index: np.ndarray, size: int) -> np.ndarray:
    return (2 * index + 1) / size - 1


def biweight(error_rad: np.ndarray, cutoff_rad: float) -> np.ndarray:
    """Return Tukey's weights ``(..., n)`` for ``error_rad (..., n, V - 1)``. Any one encoding can rule a voxel out."""
    return np.square(np.maximum(1 - np.square(error_rad / cutoff_rad), 0)).prod(-1)


def robust_fit(design: np.ndarray, values_rad: np.ndarray, start_rad: np.ndarray, cutoff_rad: float) -> np.ndarray:
    """Return the weights that fit those ``values_rad (n, V - 1)`` that lie near ``start_rad``, or on from there."""
    fitted_rad = start_rad
    for _ in range(BIWEIGHT_ROUNDS):
        error_rad = wrapped(values_rad - fitted_rad)
        weighted = design.T * biweight(error_rad, cutoff_rad)
        weights = np.linalg.lstsq(weighted @ design, weighted @ (fitted_rad + error_rad), rcond=1e-10)[0]
        fitted_rad = design @ weights
    return weights
