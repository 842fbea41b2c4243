"""The readouts of one series, each with its place among the images and in k-space."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class SortedSeries:
    """Readouts that make one set of images. The arrays run over ``rows``."""

    counters: dict[str, int]
    rows: np.ndarray
    """The ascending numbers of its readouts among all image readouts."""
    shape: tuple[int, int, int, int]
    """``(V, T, Z, Y)``."""
    coordinates: tuple[np.ndarray, ...]
    """Each readout's encoding, frame, kz and ky."""
    time_ms: np.ndarray

    @cached_property
    def line(self) -> np.ndarray:
        """``(n,)``, each readout's place in the plane of kz and ky, as one number."""
        return np.ravel_multi_index(self.coordinates[2:], self.shape[2:])

    @cached_property
    def index(self) -> np.ndarray:
        """``(n,)``, each readout's flat index into ``shape``."""
        return np.ravel_multi_index(self.coordinates, self.shape)

    @cached_property
    def offsets(self) -> np.ndarray:
        """``(2, n)``, each readout's kz and ky from the centre of k-space."""
        return np.array(self.coordinates[2:]) - np.array(self.shape[2:])[:, None] // 2

    @property
    def lines_from_centre(self) -> np.ndarray:
        return np.abs(self.offsets).max(0)

    def where(self, keep: np.ndarray) -> "SortedSeries":
        coordinates = tuple(each[keep] for each in self.coordinates)
        return replace(self, rows=self.rows[keep], coordinates=coordinates, time_ms=self.time_ms[keep])

    def owns(self, head: np.ndarray) -> np.ndarray:
        """Return which of the acquisition headers ``head (n,)`` have this series' counters."""
        is_own = np.ones(len(head), bool)
        for name, value in self.counters.items():
            is_own &= head["idx"][name] == value
        return is_own
