"""What a solver is, and the solvers that need no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import UNKNOWN_PHASE_RAD
from flowinfer.runtime.engines.contract import CONSTANTS, PreparationConstants
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import CG_SENSE, LLR, ZERO_FILLED
from flowinfer.runtime.solve.low_rank import locally_low_rank
from flowinfer.runtime.solve.residual import Fit
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import TileData, tile_data
from flowinfer.runtime.solve.tiles import Tile, tiles_with_halo

CG_STEPS = 30
CG_DAMPING = 0.015
PLANES_AT_ONCE = 8
"""Where planes do not depend on one another, this many still make the matrix products efficient."""


@dataclass(frozen=True)
class Estimate:
    images: np.ndarray
    """Complex ``(V, T, Z, Y, X)``."""
    error_rad: np.ndarray | None = None
    """``(V - 1, T, Z, Y, X)``, the standard error of each encoding's phase against the first, if it is known."""


class Solver:
    """A method, set up for one scan of ``readout`` positions and ``coils``."""

    name: str
    sha256 = trained_on = outside_range = ""
    engine = "cpu"
    constants: PreparationConstants = CONSTANTS
    states_error = False
    batch = 1
    """This many tiles are solved in one call."""

    def __init__(self, sampling: Sampling, readout: int, coils: int) -> None:
        self.sampling, self.coils = sampling, coils
        most = readout if sampling.shape[2] == 1 else PLANES_AT_ONCE
        self.tiles = tiles_with_halo(readout, 0, Solver.plane_bytes(self), most)

    def plane_bytes(self) -> int:
        """Return a generous estimate of the memory that each readout position of a tile takes."""
        encodings, frames, partitions, lines = self.sampling.shape
        return partitions * lines * (96 * self.coils + encodings * (16 * self.coils + 32 * frames))

    def estimates(self, tiles: Sequence[TileData], threads: int) -> list[Estimate]:
        raise NotImplementedError

    def fit(self, images: np.ndarray, tile: TileData) -> Fit:
        return Fit.of(images, tile)

    def solve(self, parts: Sequence[tuple[np.ndarray, np.ndarray]], threads: int = 1) -> list[tuple[Estimate, Fit]]:
        """Return the estimate and its fit for each pair of ``samples (N, C, X)`` and maps from ``coil_maps``."""
        # At a peak of 1, float32 squares neither overflow nor vanish.
        peaks = [float(np.abs(samples).max()) for samples, _ in parts]
        peaks = [peak if peak > np.finfo(np.float32).tiny else 0 for peak in peaks]
        tiles = [
            tile_data(samples / peak if peak else np.zeros_like(samples), maps, self.sampling, self.constants)
            for (samples, maps), peak in zip(parts, peaks, strict=True)
        ]
        solved = []
        for estimate, tile, peak in zip(self.estimates(tiles, threads), tiles, peaks, strict=True):
            fit = self.fit(estimate.images, tile).scaled(peak)
            with np.errstate(all="ignore"):  # The fit reports images that have diverged.
                estimate.images[...] *= peak
            solved.append((estimate, fit))
        return solved


class ZeroFilled(Solver):
    name = ZERO_FILLED

    def estimates(self, tiles: Sequence[TileData], threads: int) -> list[Estimate]:
        return [Estimate(Sense(tile.maps).adjoint(tile.samples, self.sampling)) for tile in tiles]

    def fit(self, images: np.ndarray, tile: TileData) -> Fit:
        """It does not try to explain the data, so it is asked only to be no worse than an empty image."""
        fit = super().fit(images, tile)
        return replace(fit, allowed=1.01 * fit.data)


class CgSense(Solver):
    """Least squares (Pruessmann et al., MRM 2001), each image on its own, so nothing leaks between them."""

    name = CG_SENSE

    def __init__(self, sampling: Sampling, readout: int, coils: int) -> None:
        super().__init__(sampling, readout, coils)
        # Only then is the noise of the images that of the samples, which the residual shows.
        self.states_error = coils > 1 and sampling.rate == 1

    def estimates(self, tiles: Sequence[TileData], threads: int) -> list[Estimate]:
        return [self._estimate(tile) for tile in tiles]

    def _estimate(self, tile: TileData) -> Estimate:
        sense, sampling = Sense(tile.maps), self.sampling
        images = sense.adjoint(tile.samples, sampling)
        if sampling.rate == 1:
            return Estimate(images, _noise_error_rad(images, tile) if self.states_error else None)
        # Full sampling needs no damping, and nearly full sampling little.
        damping, nothing = CG_DAMPING * (1 - 1 / sampling.rate), np.zeros_like(images[0, 0])
        for frame in np.ndindex(images.shape[:2]):
            mask = sampling.mask[frame]
            images[frame] = sense.solve(images[frame], mask, start=nothing, damping=damping, steps=CG_STEPS)
        return Estimate(images)


def _noise_error_rad(images: np.ndarray, tile: TileData) -> np.ndarray:
    """Return the phase errors of fully sampled ``images``. What their maps cannot explain of the samples is noise."""
    left = tile.samples - Sense(tile.maps).forward(images, tile.sampling)
    coils = len(tile.maps)
    variance = np.square(np.abs(left)).mean() * coils / (coils - 1)
    each = variance / 2 / np.maximum(np.square(np.abs(images)), 1e-12)
    return np.minimum(np.sqrt(each[1:] + each[:1]), np.float32(UNKNOWN_PHASE_RAD))


class LowRank(Solver):
    name = LLR

    def __init__(self, sampling: Sampling, readout: int, coils: int) -> None:
        super().__init__(sampling, readout, coils)
        self.tiles = [Tile.of(0, readout)]

    def estimates(self, tiles: Sequence[TileData], threads: int) -> list[Estimate]:
        return [Estimate(locally_low_rank(tile.samples, tile.maps, self.sampling, threads)) for tile in tiles]


BASELINES: dict[str, type[Solver]] = {solver.name: solver for solver in (CgSense, LowRank, ZeroFilled)}


def check_baseline_engine(name: str, engine: str) -> None:
    if engine not in ("auto", "cpu"):
        raise FlowError(f"the engine '{engine}' is not available for {name}, which runs on the CPU; leave --engine out")
