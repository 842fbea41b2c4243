"""The image readouts of a scan, in the blocks that they arrived in. Joining the blocks would double the memory."""

from collections.abc import Iterator

import numpy as np

from flowinfer.runtime.data.ownership import owned
from flowinfer.runtime.data.readouts import Readouts


def peaks_of(data: np.ndarray) -> np.ndarray:
    """Return the largest real or imaginary part ``(n,)`` in each readout of ``data (n, C, X)``."""
    return np.abs(data.view(np.float32)).max((1, 2), initial=0)


def in_units_of(data: np.ndarray, unit: float) -> np.ndarray:
    """Return complex64 ``data`` over ``unit``. The parts are divided apart, as complex division may overflow."""
    return (data.view(np.float32) / np.float32(unit)).view(np.complex64)


class HeldReadouts:
    """Gives readouts by their numbers among all, which are called rows."""

    def __init__(self, blocks: list[Readouts], peaks: np.ndarray) -> None:
        self._blocks = blocks
        self._starts = np.cumsum([0, *map(len, blocks)])
        self.peaks = peaks
        """``(n,)``, as ``peaks_of`` gives them."""

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the data ``(n, C, X)`` of the ascending ``rows``, block by block. It must not be changed."""
        bounds = np.searchsorted(rows, self._starts)
        for number in np.flatnonzero(np.diff(bounds)):
            data, own = self._blocks[number].data, rows[bounds[number] : bounds[number + 1]]
            yield data if len(own) == len(data) else data[own - self._starts[number]]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy ``(n, C, X)`` of the ascending ``rows``."""
        return np.concatenate(list(self.pieces(rows)))

    def put(self, rows: np.ndarray, data: np.ndarray) -> None:
        """Replace the ascending ``rows`` by ``data (n, C, X)``."""
        bounds = np.searchsorted(rows, self._starts)
        for number in np.flatnonzero(np.diff(bounds)):
            block, part = self._blocks[number], slice(bounds[number], bounds[number + 1])
            block = self._blocks[number] = Readouts(block.head, owned(block.data))
            block.data[rows[part] - self._starts[number]] = data[part]
        self.peaks[rows] = peaks_of(data)


def gather(blocks: list[Readouts], positions: np.ndarray, unit: float, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the samples ``(N, C, X)`` divided by ``unit``, with repeated readouts averaged by their ``weights``.

    ``positions`` is each readout's place along N, or -1 to leave it out. ``blocks`` is emptied, so that each is freed
    as it is copied.
    """
    _, coils, readout = blocks[0].data.shape
    is_used = positions >= 0
    weights = np.ones(len(positions)) if weights is None else weights
    shares = (weights / np.bincount(positions[is_used], weights[is_used])[positions]).astype(np.float32)
    is_alone = np.bincount(positions[is_used])[positions] == 1
    samples = np.zeros((positions.max() + 1, coils, readout), np.complex64)
    stop = len(positions)
    while blocks:
        block = blocks.pop()
        stop -= len(block)
        rows = stop + np.flatnonzero(is_used[stop : stop + len(block)])
        data = in_units_of(block.where(is_used[stop : stop + len(block)]).data, unit)
        if is_alone[rows].all():
            samples[positions[rows]] = data
        else:
            for place, values in zip(positions[rows], data * shares[rows, None, None], strict=True):
                samples[place] += values
    return samples
