"""Sampling patterns. Each returns a boolean mask ``(V, T, Z, Y)``."""

import math

import numpy as np

from flowinfer.train.simulation.protocol import Pattern


def sampling_mask(
    pattern: Pattern, shape: tuple[int, int, int, int], rate: float, rng: np.random.Generator
) -> np.ndarray:
    encodings, frames, partitions, lines = shape
    match pattern:
        case Pattern.KT_GAUSSIAN:
            mask = _kt_gaussian(frames, partitions, lines, rate, rng)
        case Pattern.KT_GAUSSIAN_PER_ENCODING:
            mask = np.stack([_kt_gaussian(frames, partitions, lines, rate, rng) for _ in range(encodings)])
        case Pattern.INTERLEAVED | Pattern.REAL_TIME:
            mask = _lattice(partitions, lines, round(rate)) == (np.arange(frames) % round(rate))[:, None, None]
            mask[:, partitions // 2, lines // 2] |= pattern == Pattern.REAL_TIME
        case Pattern.REGULAR:
            mask = _lattice(partitions, lines, round(rate)) == 0
            mask |= _near_centre(partitions, min(partitions // 4, 6))[:, None] & _near_centre(
                lines, min(lines // 6, 12)
            )
        case Pattern.FULL:
            mask = np.ones((partitions, lines), bool)
    return np.broadcast_to(mask, shape).copy()


def free_running_counts(shape: tuple[int, int, int, int], rate: float, rng: np.random.Generator) -> np.ndarray:
    """Return how often each point ``(V, T, Z, Y)`` is read by a scan that runs on regardless of the heartbeat.

    Its points fall into the frames by chance, with a density that sinks as a random power of the radius, as that of
    Cartesian spirals and of variable-density patterns does.
    """
    encodings, frames, partitions, lines = shape
    radius = np.hypot(*np.meshgrid(*((np.arange(n) - n // 2) / (n / 2) for n in (partitions, lines)), indexing="ij"))
    density = (radius + rng.uniform(0.03, 0.4)) ** -rng.uniform(0.3, 2.2) * (radius <= rng.choice([1, 2]))
    readouts = max(2, round(partitions * lines / rate))
    draws = (encodings if rng.random() < 0.3 else 1, frames)
    counts = rng.multinomial(readouts, density.ravel() / density.sum(), draws).reshape(*draws, partitions, lines)
    counts[..., partitions // 2, lines // 2] += rng.poisson(rng.uniform(0, 0.1) * readouts + 0.5, draws)
    return np.broadcast_to(counts, shape)


def _near_centre(size: int, reach: int) -> np.ndarray:
    return np.abs(np.arange(size) - size // 2) <= reach


def _lattice(partitions: int, lines: int, rate: int) -> np.ndarray:
    """``(Z, Y)``: which of ``rate`` sheared lattices each point lies on. Lattice 0 holds the centre."""
    shear = math.isqrt(rate)
    return np.add.outer(shear * (np.arange(partitions) - partitions // 2), np.arange(lines) - lines // 2) % rate


def _kt_gaussian(frames: int, partitions: int, lines: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """``(T, Z, Y)``: Gaussian density, a minimum distance within a frame, and a bias against repeats across frames."""
    z, y = (axis.ravel() for axis in np.indices((partitions, lines)))
    density = np.exp(-12.5 * (((z - (partitions - 1) / 2) / partitions) ** 2 + ((y - (lines - 1) / 2) / lines) ** 2))
    exclusion_radius = 3 * (1 - density / 2)
    near = np.hypot(*np.mgrid[-2:3, -2:3])
    wanted = max(1, int(partitions * lines / rate))
    weight = density.copy()
    mask = np.zeros((frames, partitions * lines), bool)
    for frame in mask:
        frame[partitions // 2 * lines + lines // 2] = True
        # Each pass forgets the exclusions of the last; low rates need several to reach their count.
        while (missing := wanted - int(frame.sum())) > 0:
            forbidden = np.zeros((partitions + 4, lines + 4), bool)
            chance = weight * ~frame
            for point in rng.choice(len(frame), max(2 * missing, 1000), p=chance / chance.sum()).tolist():
                row, column = divmod(point, lines)
                if forbidden[row + 2, column + 2]:
                    continue
                forbidden[row : row + 5, column : column + 5] |= near < exclusion_radius[point]
                frame[point] = True
                weight[point] /= 2
                missing -= 1
                if not missing:
                    break
    return mask.reshape(frames, partitions, lines)
