"""Smooth coil maps on a grid that is wider than the field of view, where the body is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.solve.smooth_fields import Grid, SmoothField, interpolated, positions

MARGINS = (0.15, 0.3, 0.0)
"""How far the body may lie beyond each edge along Z, Y and X, as a share of the field of view."""
NO_MARGINS = (0.0, 0.0, 0.0)
MIN_BELIEF = 0.5
"""Where body beyond the edges is believed less than this, the margins have no maps."""


@dataclass(frozen=True)
class ScanMaps:
    """The fitted fields, which give the maps of any tile."""

    within: SmoothField
    beyond: SmoothField | None
    """None if nothing folds over."""
    belief: np.ndarray
    """On ``grid``: how surely there is body beyond the field of view. Within it, 0."""
    grid: Grid
    shape: tuple[int, int, int]
    """``(Z, Y, X)``."""

    def in_view(self, x: slice) -> np.ndarray:
        """Return the maps ``(C, Z, Y, X)`` of the field of view alone."""
        return self.within.unit_on(grid_of(self.shape, NO_MARGINS, x))

    def __call__(self, x: slice = slice(None)) -> np.ndarray:
        """Return the maps ``(C, Z, Y, X)`` of the readout positions ``x``, with a root sum of squares of 1.

        Where the body folds over, Z and Y have margins, in which the maps are scaled by the ``belief``.
        """
        if self.beyond is None:
            return self.in_view(x)
        grid = grid_of(self.shape, MARGINS, x)
        belief = interpolated(self.belief, self.grid, grid)
        belief *= belief > MIN_BELIEF
        belief[view_of(grid, self.shape)] = 1
        for axis in (0, 1):
            is_used = np.asarray(belief.any((1 - axis, 2)))
            unused = min(is_used.argmax(), is_used[::-1].argmax())
            kept = np.arange(unused, len(is_used) - unused)
            belief, grid[axis] = belief.take(kept, axis), grid[axis][kept]
        z, y = view_of(grid, self.shape)
        inner = self.in_view(x)
        if inner.shape[1:] == belief.shape:
            return inner
        maps = self.beyond.unit_on(grid) * belief
        maps[:, z, y] = inner
        return maps


def grid_of(shape: Sequence[int], margins: Sequence[float], x: slice | np.ndarray) -> list[np.ndarray]:
    """Return the positions of ``shape (Z, Y, X)`` with its ``margins``, at the readout positions ``x``."""
    along_z, along_y, along_x = (positions(size, round(far * size)) for size, far in zip(shape, margins, strict=True))
    return [along_z, along_y, along_x[x]]


def view_of(grid: Grid, sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return where the field of view lies along Z and Y of a wider grid."""
    return tuple(slice((len(grid[axis]) - sizes[axis]) // 2, (len(grid[axis]) + sizes[axis]) // 2) for axis in (0, 1))
