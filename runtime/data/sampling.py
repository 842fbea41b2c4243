"""Which k-space points were acquired. Samples are stored as a list, never on the zero-filled grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse


@dataclass(frozen=True, eq=False)
class Sampling:
    shape: tuple[int, int, int, int]
    """Encodings, frames, partitions and lines: ``(V, T, Z, Y)``."""
    index: np.ndarray
    """``(N,)`` ascending, distinct flat indices into ``shape``."""
    repeats: np.ndarray | None = None
    """float32 ``(N,)``: how many readouts' worth were averaged into each sample. None stands for one each."""

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "Sampling":
        """``mask`` is boolean, ``(V, T, Z, Y)``."""
        encodings, frames, partitions, lines = mask.shape
        return cls((encodings, frames, partitions, lines), np.flatnonzero(mask))

    @cached_property
    def mask(self) -> np.ndarray:
        """Boolean, ``(V, T, Z, Y)``."""
        mask = np.zeros(self.shape, bool)
        mask.flat[self.index] = True
        return mask

    @cached_property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """Encoding, frame, kz and ky of each sample, each ``(N,)``."""
        return np.unravel_index(self.index, self.shape)

    @property
    def rate(self) -> float:
        """The true acceleration R: grid points per acquired point."""
        return math.prod(self.shape) / len(self.index)

    @property
    def frame_rates(self) -> np.ndarray:
        """``(T,)``, the true R of each frame, which is infinite for an empty one."""
        with np.errstate(divide="ignore"):
            return math.prod(self.shape) / self.shape[1] / np.bincount(self.coordinates[1], minlength=self.shape[1])

    @cached_property
    def counts(self) -> np.ndarray:
        """``(N,)``, the ``repeats`` as an array."""
        return np.ones(len(self.index), np.float32) if self.repeats is None else self.repeats

    @cached_property
    def radius(self) -> np.ndarray:
        """``(N,)``, each sample's distance from the centre of k-space, where the edge is at 1."""
        offsets = [(k - size // 2) / (size / 2) for k, size in zip(self.coordinates[2:], self.shape[2:], strict=True)]
        return np.hypot(*offsets)

    def where(self, keep: np.ndarray) -> "Sampling":
        """Return the sampling of the samples that the boolean ``keep (N,)`` marks."""
        return Sampling(self.shape, self.index[keep], None if self.repeats is None else self.repeats[keep])

    def select(self, encodings: Sequence[int]) -> tuple["Sampling", np.ndarray]:
        """The sampling of some ascending ``encodings``, and the positions of their samples in this one."""
        return Sampling.from_mask(self.mask[list(encodings)]), np.flatnonzero(np.isin(self.coordinates[0], encodings))

    @cached_property
    def slots(self) -> np.ndarray:
        """``(N,)``, each sample's number within its kz row of its frame."""
        row = self.index // self.shape[3]
        return np.arange(len(row)) - np.searchsorted(row, row)

    def pack(self, values: np.ndarray) -> np.ndarray:
        """``(N, ...)`` to ``(V, T, Z, M, ...)``: the samples of each kz row side by side, padded with zeros."""
        packed = np.zeros((*self.shape[:3], self.slots.max() + 1, *values.shape[1:]), values.dtype)
        packed[(*self.coordinates[:3], self.slots)] = values
        return packed

    @cached_property
    def _time_sum(self) -> scipy.sparse.csr_array:
        """The matrix ``(V Z Y, N)`` that adds up the frames."""
        encoding, _, kz, ky = self.coordinates
        grid = (self.shape[0], *self.shape[2:])
        places = np.ravel_multi_index((encoding, kz, ky), grid), np.arange(len(self.index))
        return scipy.sparse.csr_array((self.counts, places), (math.prod(grid), len(self.index)))

    def sum_over_frames(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pool ``samples (N, C, X)``. Return the sums ``(V, Z, Y, C, X)`` and the readouts in each, ``(V, Z, Y)``."""
        grid = (self.shape[0], *self.shape[2:])
        parts = np.ascontiguousarray(samples).reshape(len(samples), -1).view(samples.real.dtype)
        sums = (self._time_sum @ parts).view(samples.dtype)
        return sums.reshape(*grid, *samples.shape[1:]), self._time_sum.sum(1).reshape(grid)
