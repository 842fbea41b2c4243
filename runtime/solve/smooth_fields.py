"""Smooth vector fields in Z, Y and X, as short cosine series. Unlike a Fourier series these need not wrap round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.solve.sense import normalise_maps

Grid = Sequence[np.ndarray]
"""The positions along Z, Y and X, in fields of view from the centre."""


def positions(size: int, margin: int = 0) -> np.ndarray:
    """Return the positions of ``size`` voxels, and of ``margin`` more on each side."""
    return (np.arange(-margin, size + margin) - size // 2) / size


def along_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply the last three axes of ``values (C, Z, Y, X)`` by a matrix each."""
    along_z, along_y, along_x = (matrix.astype(values.dtype) for matrix in matrices)
    values = along_y @ (values.reshape(-1, values.shape[3]) @ along_x.T).reshape(*values.shape[:3], -1)
    return (along_z @ values.reshape(*values.shape[:2], -1)).reshape(len(values), -1, *values.shape[2:])


def interpolated(values: np.ndarray, known: Grid, wanted: Grid) -> np.ndarray:
    """Interpolate ``values (Z, Y, X)`` linearly from one grid to another."""
    hats = [
        np.stack([np.interp(new, old, row) for row in np.eye(len(old))], 1)
        for new, old in zip(wanted, known, strict=True)
    ]
    return along_axes(values[None], hats)[0]


@dataclass(frozen=True)
class SmoothField:
    series: np.ndarray
    """complex64 ``(C, terms along Z, along Y, along X)``."""
    span: Sequence[float]
    """Along each axis, the fields of view in half a period of the first cosine. It is more than the fitted grid, so
    that the slope at the edge is free."""

    def unit_on(self, grid: Grid) -> np.ndarray:
        """Return the field ``(C, Z, Y, X)``, scaled to a length of 1 in each voxel."""
        return normalise_maps(along_axes(self.series, _cosines(grid, self.series.shape[1:], self.span)))[0]


class FieldFit:
    """Least squares for at most so many ``terms``, with ``weights (Z, Y, X)`` and a penalty on curvature."""

    def __init__(
        self, weights: np.ndarray, grid: Grid, *, terms: Sequence[int], span: Sequence[float], roughness: float
    ) -> None:
        terms = [min(most, len(along)) for most, along in zip(terms, grid, strict=True)]
        self._span, self._basis = span, _cosines(grid, terms, span)
        products = [(matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1).T for matrix in self._basis]
        by_axis = along_axes(weights[None].astype(np.float64), products).reshape(np.repeat(terms, 2))
        gram = by_axis.transpose(0, 2, 4, 1, 3, 5).reshape(np.prod(terms), -1)
        curvature = np.square(np.indices(terms)).sum(0)
        self._penalty = (roughness * max(gram[0, 0], TINY) * (1 + curvature) ** 2).astype(np.float32)
        gram[np.diag_indices_from(gram)] += self._penalty.ravel()
        self._factors = scipy.linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)

    def solve(self, weighted: np.ndarray) -> SmoothField:
        """Fit a target that is known in every voxel. ``weighted (C, Z, Y, X)`` is that target times the weights."""
        return SmoothField(self._divided(self._projected(weighted)), self._span)

    def refine(
        self, start: SmoothField, back_projection: np.ndarray, normal: Callable[[np.ndarray], np.ndarray], steps: int
    ) -> SmoothField:
        """Fit a target that is seen only through an operator, by conjugate gradients for each coil on its own.

        ``back_projection`` and the operator's ``normal`` are on the grid. The weights, which should resemble the
        latter, are the preconditioner.
        """

        def curved(series: np.ndarray) -> np.ndarray:
            return self._projected(normal(along_axes(series, self._basis))) + self._penalty * series

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return (left.conj() * right).real.sum((1, 2, 3), keepdims=True)

        series = start.series
        residual = self._projected(back_projection) - curved(series)
        direction, previous = np.zeros_like(series), np.ones(1, np.float32)
        for _ in range(steps):
            divided = self._divided(residual)
            energy = dot(residual, divided)
            direction = divided + energy / np.maximum(previous, TINY) * direction
            change = curved(direction)
            step = energy / np.maximum(dot(direction, change), TINY)
            series, residual, previous = series + step * direction, residual - step * change, energy
        return SmoothField(series, self._span)

    def _projected(self, values: np.ndarray) -> np.ndarray:
        return along_axes(values, [matrix.T for matrix in self._basis])

    def _divided(self, series: np.ndarray) -> np.ndarray:
        parts = np.vstack([series.real, series.imag]).reshape(2 * len(series), -1)
        real, imag = np.split(scipy.linalg.cho_solve(self._factors, parts.T, check_finite=False).T, 2)
        return (real + 1j * imag).astype(np.complex64).reshape(series.shape)


def _cosines(grid: Grid, terms: Sequence[int], span: Sequence[float]) -> list[np.ndarray]:
    """Return the basis ``(positions, terms)`` of each axis."""
    return [cosines(*axis) for axis in zip(grid, terms, span, strict=True)]


def cosines(along: np.ndarray, terms: int, span: float) -> np.ndarray:
    """Return the basis ``(positions, terms)`` of one axis."""
    return np.cos(np.pi * np.outer(along / span + 0.5, np.arange(terms)))
