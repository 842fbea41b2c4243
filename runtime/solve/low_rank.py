"""Locally low-rank reconstruction, the CMRx4DFlow challenge's classical baseline, by FISTA with a falling step.

The prior is that of Trzasko and Manduca (ISMRM 2011), and the solver that of Beck and Teboulle (SIIMS 2009).
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense

BLOCK = 8
ITERATIONS = 70
FIRST_STEP = 0.3
STEP_DECAY = 0.97
WEIGHT_BY_RATE = {1: 0.0, 10: 0.4, 20: 0.6, 30: 0.6, 40: 0.8, 50: 0.8}
"""From R = 10 on, those that CLEAR's authors tuned on the challenge's scans."""


def locally_low_rank(samples: np.ndarray, maps: np.ndarray, sampling: Sampling, threads: int = 1) -> np.ndarray:
    """Return images ``(V, T, Z, Y, X)`` from ``samples (N, C, X)``, each encoding on its own."""
    _, _, kz, ky = sampling.coordinates
    distance = np.hypot(kz - sampling.shape[2] // 2, ky - sampling.shape[3] // 2)
    centre = samples[distance == distance.min()].sum(2) / samples.shape[2] ** 0.5
    weight = np.interp(sampling.rate, list(WEIGHT_BY_RATE), list(WEIGHT_BY_RATE.values()))
    threshold, sense = float(weight * np.median(np.abs(centre)) / 10), Sense(maps)

    def solve(encoding: int) -> np.ndarray:
        own, positions = sampling.select([encoding])
        data, rng = samples[positions], np.random.default_rng(0)
        ahead = images = sense.adjoint(data, own)
        momentum, step = 1.0, FIRST_STEP
        for _ in range(ITERATIONS):
            ahead = ahead - step * sense.adjoint(sense.forward(ahead, own) - data, own)
            last, images = images, shrink_blocks(ahead[0], step * threshold, rng.integers(BLOCK, size=3))[None]
            last_momentum, momentum = momentum, (1 + (1 + 4 * momentum**2) ** 0.5) / 2
            ahead = images + (last_momentum - 1) / momentum * (images - last)
            step *= STEP_DECAY
        return images

    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(solve, range(sampling.shape[0]))))


def shrink_blocks(images: np.ndarray, threshold: float, shift: np.ndarray) -> np.ndarray:
    """Lower the singular values of each block's frames-by-voxels matrix. ``images`` is ``(T, Z, Y, X)``."""
    frames, *shape = images.shape
    edges = [min(BLOCK, size) for size in shape]
    padded = np.pad(
        np.roll(images, shift, (1, 2, 3)), [(0, 0), *((0, -n % e) for n, e in zip(shape, edges, strict=True))]
    )
    split = [size for length, edge in zip(padded.shape[1:], edges, strict=True) for size in (length // edge, edge)]
    blocks = padded.reshape(frames, *split).transpose(1, 3, 5, 0, 2, 4, 6)
    matrices = blocks.reshape(-1, frames, np.prod(edges))
    squares, vectors = np.linalg.eigh(matrices @ matrices.conj().swapaxes(1, 2))
    gains = np.maximum(1 - threshold / np.sqrt(np.maximum(squares, TINY)), 0)
    blocks[...] = ((vectors * gains[:, None]) @ vectors.conj().swapaxes(1, 2) @ matrices).reshape(blocks.shape)
    return np.roll(padded[:, : shape[0], : shape[1], : shape[2]], -shift, (1, 2, 3))
