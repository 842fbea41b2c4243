"""What goes wrong in real scans: fold-over, spikes, and frames that get few readouts or none."""

import numpy as np

from flowinfer.runtime.errors import FlowError
from flowinfer.train.simulation.coils import turned
from flowinfer.train.simulation.protocol import Protocol

THIN_FRAME_SHARE = 0.25
"""A thin frame keeps about this share of its readouts."""


def folded(images: np.ndarray, plane: tuple[int, int]) -> np.ndarray:
    """Return ``images (C, Z, Y, X)`` on a smaller ``plane (Z, Y)``, with what lies beyond it wrapped in."""
    for axis, size in enumerate(plane, 1):
        if (wide := images.shape[axis]) > size:
            before = (size // 2 - wide // 2) % size
            widths = [(before, -(before + wide) % size) if each == axis else (0, 0) for each in range(images.ndim)]
            padded = np.pad(images, widths)
            images = np.sum(np.split(padded, padded.shape[axis] // size, axis), axis=0)
    return images


def kept_readouts(frame: np.ndarray, protocol: Protocol, rng: np.random.Generator) -> np.ndarray:
    """Return which readouts ``(n,)`` the thin and the empty frames leave, given each one's ``frame``."""
    is_lost = np.isin(frame, protocol.thin_frames) & (rng.random(len(frame)) > THIN_FRAME_SHARE)
    return ~is_lost & ~np.isin(frame, protocol.empty_frames)


def add_spikes(data: np.ndarray, count: int, rows: np.ndarray, rng: np.random.Generator) -> None:
    """Add to one sample in ``count`` of the ``rows`` of ``data (n, C, X)`` a spark as high as the scan's peak.

    Every coil picks it up, with a phase of its own.
    """
    _, coils, samples = data.shape
    if count > len(rows):
        raise FlowError(f"the scan has only {len(rows)} readouts; lower --spikes")
    if count:
        sparks = np.abs(data).max() * turned(rng.uniform(0, 2 * np.pi, (count, coils)))
        data[rng.choice(rows, count, replace=False), :, rng.integers(samples, size=count)] += sparks
