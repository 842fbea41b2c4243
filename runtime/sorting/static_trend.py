"""How the static signal of each line of k-space changes with the depth of breathing.

Motion changes an image by its slope times a smooth field. In k-space the slope is a factor ``i k`` or a derivative
along the readout, and mixing the coils stands in for the smooth field, as in GRAPPA (Griswold et al., MRM 2002). So
one matrix for each readout position predicts every line's change from its mean. Being fitted to all lines at once, it
holds for those that were acquired at a single depth too.
"""

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.fourier import TINY
from flowinfer.runtime.sorting.shifts import centred_in_groups, evening_weights, group_sums, slope_along_x
from flowinfer.runtime.system.machine import require_memory

MAX_COILS, MAX_LINES, LINES_PER_COIL = 16, 500, 8
"""The fit uses at most this many coil combinations and lines, and needs this many lines for each combination."""
DAMPING = 1e-3
SMOOTHING_VOXELS = 1.5
PIECE_LINES = 512


class StaticTrend:
    """Takes the readouts of a series piece by piece, given each one's ``line``, ``depth`` and ``frequencies``."""

    def __init__(self, line: np.ndarray, depth: np.ndarray, frequencies: np.ndarray, shape: tuple[int, ...]) -> None:
        counts = np.bincount(line)
        self._line, self._share, self._centred = line, 1 / counts[line], centred_in_groups(line, depth)
        self._mean_depth = (np.bincount(line, depth) / counts).astype(np.float32)
        self._spread = np.bincount(line, self._centred**2).astype(np.float32)
        # Both axes get a deviation of 1, so that the damping treats them alike.
        own = frequencies[:, np.unique(line, return_index=True)[1]]
        self._frequencies = own / np.maximum(own.std(1, keepdims=True), np.float32(TINY))
        require_memory(16 * len(counts) * int(np.prod(shape)), "compensating the breathing")
        self._means = np.zeros((len(counts), *shape), np.complex64)
        self._trends = np.zeros_like(self._means)

    def add(self, members: np.ndarray, data: np.ndarray) -> None:
        """Add the ``data (n, C, X)`` of the readouts with the numbers ``members (n,)``."""
        lines, group = np.unique(self._line[members], return_inverse=True)
        self._means[lines] += group_sums(group, self._share[members], data)
        self._trends[lines] += group_sums(group, self._centred[members], data)

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each line's static signal at depth 0, and its change per unit of depth. Both are ``(lines, C, X)``."""
        means, trends, weights = self._means, self._trends, evening_weights(self._means)
        used = np.argsort(-self._spread / weights)[: min(MAX_LINES, np.count_nonzero(self._spread))]
        by_coil = means[used].swapaxes(0, 1).reshape(means.shape[1], -1)
        count = int(np.clip(len(used) // LINES_PER_COIL, 1, MAX_COILS))
        combinations = np.linalg.eigh(by_coil @ by_coil.conj().T)[1][:, -count:].conj().T

        def features(lines: np.ndarray | slice) -> np.ndarray:
            """Return ``(X, lines, 4 * combinations)``."""
            mixed, (kz, ky) = combinations @ means[lines], self._frequencies[:, lines, None, None]
            return np.concatenate([mixed, slope_along_x(mixed), kz * mixed, ky * mixed], 1).transpose(2, 0, 1).copy()

        known = features(used)
        weighted = (known.conj() * weights[used, None]).swapaxes(1, 2)
        gram, target = (
            scipy.ndimage.gaussian_filter1d(weighted @ each, SMOOTHING_VOXELS, axis=0).astype(np.complex128)
            for each in (known * self._spread[used, None], trends[used].transpose(2, 0, 1).copy())
        )
        damping = DAMPING * gram.diagonal(axis1=1, axis2=2).real.mean(1)[:, None, None] + TINY
        matrices = np.linalg.solve(gram + damping * np.eye(gram.shape[1]), target).astype(np.complex64)
        for start in range(0, len(means), PIECE_LINES):
            piece = slice(start, start + PIECE_LINES)
            trends[piece] = (features(piece) @ matrices).transpose(1, 2, 0)
            means[piece] -= self._mean_depth[piece, None, None] * trends[piece]
        return means, trends
