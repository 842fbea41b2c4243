"""The default model on random inputs from the corners of what is accepted:  python benchmarks/stability.py [COUNT]"""

import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.engines.model import load_model
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.learned import Learned
from flowinfer.runtime.system.machine import core_count
from flowinfer.train.simulation.random_scan import extreme_tile


def trial(seed: int) -> tuple[bool, bool, float, float]:
    """Whether the images are finite and pass the check, their residual, and their peak over the largest sample."""
    with threadpool_limits(1):
        tile = extreme_tile(np.random.default_rng([2, seed]))
        solver = Learned(tile.sampling, tile.samples.shape[2], tile.samples.shape[1], load_model("default"))
        maps = estimate_maps(tile.samples, tile.sampling, solver.constants)(slice(None))
        ((estimate, fit),) = solver.solve([(tile.samples, maps)])
    images = estimate.images
    peak = float(np.abs(images).max()) / max(float(np.abs(tile.samples).max()), TINY)
    return bool(np.isfinite(images).all()), fit.is_sound, (fit.residual / (fit.data or 1)) ** 0.5, peak


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    with ProcessPoolExecutor(core_count()) as pool:
        finite, sound, residual, peak = map(np.array, zip(*pool.map(trial, range(count), chunksize=10), strict=True))
    print(f"{count} inputs: {np.sum(~finite)} not finite, {np.sum(~sound)} refused by the residual check")
    print(f"relative residual: median {np.median(residual):.2f}, largest {residual.max():.2f}")
    print(f"brightest voxel over largest sample: at most {peak.max():.2f}")
    if not sound.all():
        print("refused seeds:", *np.flatnonzero(~sound))
    sys.exit(int(not finite.all()))
