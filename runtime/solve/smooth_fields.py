"""Smooth vector fields in Z, Y and X, as short cosine series. Unlike a Fourier series these need not wrap round."""

from collections.abc import Sequence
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

    @classmethod
    def fit(
        cls,
        weighted: np.ndarray,
        weights: np.ndarray,
        grid: Grid,
        *,
        terms: Sequence[int],
        span: Sequence[float],
        roughness: float,
    ) -> "SmoothField":
        """Fit at most so many ``terms`` by least squares, with a penalty on curvature.

        ``weighted (C, Z, Y, X)`` is the target times the ``weights (Z, Y, X)``.
        """
        terms = [min(most, len(along)) for most, along in zip(terms, grid, strict=True)]
        basis = _cosines(grid, terms, span)
        products = [(matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1).T for matrix in basis]
        by_axis = along_axes(weights[None].astype(np.float64), products).reshape(np.repeat(terms, 2))
        gram = by_axis.transpose(0, 2, 4, 1, 3, 5).reshape(np.prod(terms), -1)
        curvature = np.square(np.indices(terms)).sum(0).ravel()
        gram[np.diag_indices_from(gram)] += roughness * max(gram[0, 0], TINY) * (1 + curvature) ** 2
        projected = along_axes(weighted, [matrix.T for matrix in basis]).reshape(len(weighted), -1)
        factors = scipy.linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
        real, imag = np.split(scipy.linalg.cho_solve(factors, np.vstack([projected.real, projected.imag]).T).T, 2)
        return cls((real + 1j * imag).astype(np.complex64).reshape(-1, *terms), span)


def _cosines(grid: Grid, terms: Sequence[int], span: Sequence[float]) -> list[np.ndarray]:
    """Return the basis ``(positions, terms)`` of each axis."""
    return [
        np.cos(np.pi * np.outer(along / length + 0.5, np.arange(count)))
        for along, count, length in zip(grid, terms, span, strict=True)
    ]
