"""The sampling of a training example, drawn from the range that scans use."""

import numpy as np

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.train.simulation.body.canvas import log_uniform
from flowinfer.train.simulation.patterns import free_running_counts, sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.variety import Variety

RATES = (1.5, 52.0)
MIN_FRAMES = 3
MAX_RATE_2D = 14
MAX_RATE_PER_FRAME = 3.5
MIN_COVERAGE = 0.15
"""This is about the least of k-space that the patterns below cover with all their frames."""
UNDERSAMPLED = (Pattern.KT_GAUSSIAN, Pattern.KT_GAUSSIAN_PER_ENCODING, Pattern.INTERLEAVED, Pattern.REGULAR)
SHARE_FREE_RUNNING = 0.22


def training_sampling(shape: tuple[int, int, int, int], variety: Variety, rng: np.random.Generator) -> Sampling:
    """Draw a sampling of ``shape (V, T, Z, Y)``, with the pattern and rate of ``variety`` or with random ones."""
    shares = [0.3, 0.1, 0.35, 0.25] if shape[2] == 1 else [0.62, 0.22, 0.08, 0.08]
    pattern = variety.pattern or UNDERSAMPLED[rng.choice(len(shares), p=shares)]
    rate = rng.choice(variety.rates) if variety.rates else _random_rate(pattern, shape, rng)
    if variety.pattern:
        return Sampling.from_mask(sampling_mask(pattern, shape, rate, rng))
    if pattern in UNDERSAMPLED[:2] and rng.random() < SHARE_FREE_RUNNING:
        counts = free_running_counts(shape, rate, rng)
    else:
        counts = sampling_mask(pattern, shape, rate, rng) * np.int64(1)
    keep = (counts > 0) & _survivors(shape, variety.share_troubled, rng)
    if not keep.any((1, 2, 3)).all():
        keep = counts > 0
    return Sampling(shape, np.flatnonzero(keep), counts[keep].astype(np.float32))


def _random_rate(pattern: Pattern, shape: tuple[int, int, int, int], rng: np.random.Generator) -> float:
    _, frames, partitions, lines = shape
    is_2d = partitions == 1
    if pattern is Pattern.REGULAR:  # From 1, as a full scan with one thin frame needs a model too.
        return rng.uniform(1, 4.5 if is_2d else 7)
    if pattern in (Pattern.INTERLEAVED, Pattern.REAL_TIME):
        return rng.uniform(2, max(2, min(frames, 12 if is_2d else 20)))
    if is_2d:
        return rng.uniform(2, max(2, min(MAX_RATE_2D, lines / 2.5)))
    rate = rng.uniform(8, RATES[1]) if rng.random() < 0.88 else log_uniform(rng, RATES[0], 8)
    return min(rate, MAX_RATE_PER_FRAME * frames)


def _survivors(shape: tuple[int, int, int, int], share_thin: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the points ``(T, Z, Y)`` that gating, partial Fourier and short heartbeats leave."""
    _, frames, partitions, lines = shape
    kept_share = rng.uniform(rng.uniform(0.2, 0.9), 1, frames) if rng.random() < 0.12 else np.ones(frames)
    if rng.random() < share_thin:
        kept_share[rng.integers(frames, size=rng.integers(1, 3))] = max(0, rng.uniform(-0.25, 0.6))
    keep = rng.random((frames, partitions, lines)) < kept_share[:, None, None]
    if rng.random() < 0.06:
        keep[..., : int(lines * rng.uniform(0.1, 0.25))] = False
    return keep
