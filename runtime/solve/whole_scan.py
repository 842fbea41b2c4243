"""Solve a scan tile by tile, on all cores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby

import numpy as np

from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.solve.coil_maps import maps_of
from flowinfer.runtime.solve.residual import Fit, require_sound
from flowinfer.runtime.solve.sense import normalise_maps
from flowinfer.runtime.solve.solvers import Estimate, Solver
from flowinfer.runtime.solve.tiles import Tile
from flowinfer.runtime.system.machine import core_count, free_bytes, require_memory

RESULT_BYTES = 20
"""Each voxel of each image is later joined by its magnitude, its velocity and that velocity's error."""


def solve_scan(scan: Scan, solver: Solver, report: Callable[[int, int], None]) -> tuple[Estimate, list[Fit]]:
    """Return the whole estimate, and the fit of each tile. ``report`` gets the tiles that are done, and their total."""
    tiles, shape = solver.tiles, scan.image_shape
    result_bytes, tile_bytes = RESULT_BYTES * math.prod(shape), tiles[0].width * solver.plane_bytes()
    require_memory(result_bytes + tile_bytes, "reconstructing this scan")
    room = max(1, (free_bytes() - result_bytes) // tile_bytes)
    workers = min(core_count(), len(tiles), room)
    size = max(1, min(solver.batch, len(tiles) // workers, room // workers))
    groups = [list(group) for _, group in groupby(tiles, lambda tile: tile.width)]
    batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
    overlaps = np.zeros(shape[-1], np.float32)
    for tile in tiles:
        overlaps[tile.kept] += 1

    report(0, len(tiles))
    maps = maps_of(scan, solver.constants)

    def solve(batch: Sequence[Tile]) -> list[tuple[Estimate, Fit]]:
        return solver.solve(
            [(scan.samples[..., tile.read], maps(tile.read)) for tile in batch], core_count() // workers
        )

    images = np.zeros(shape, np.complex64)
    error_rad = np.zeros((shape[0] - 1, *shape[1:]), np.float32) if solver.states_error else None
    fits: list[Fit] = []
    pool = ThreadPoolExecutor(workers)
    try:
        for tile, (estimate, fit) in zip(tiles, chain.from_iterable(pool.map(solve, batches)), strict=True):
            require_sound(fit, f"at readout position {tile.kept.start}" if len(tiles) > 1 else "of this scan")
            share = 1 / overlaps[tile.kept]
            images[..., tile.kept] += estimate.images[..., tile.inner] * share
            if error_rad is not None and estimate.error_rad is not None:
                error_rad[..., tile.kept] += estimate.error_rad[..., tile.inner] * share
            fits.append(fit)
            report(len(fits), len(tiles))
    finally:
        pool.shutdown(cancel_futures=True)
    if scan.maps is not None:  # They were solved with at a root sum of squares of 1.
        images *= normalise_maps(scan.maps)[1]
    return Estimate(images, error_rad), fits
