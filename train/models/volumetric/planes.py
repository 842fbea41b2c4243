"""A batch of tiles, seen as planes that have neighbours along the readout.

One exported graph serves 2D and 3D scans, so the difference between them is arithmetic on sizes, never a branch.
"""

import torch
from torch import Tensor

from flowinfer.train.unrolling.operators import Problem, SampledSense, as_kspace, by_slot

NEIGHBOUR_SHARE = 0.35
"""A full blend along one axis takes this share from each of the two neighbours."""


class Planes:
    """The inputs of the model contract, with N planes in place of B tiles."""

    def __init__(self, problem: Problem, operator: type[SampledSense]) -> None:
        assert problem.noise is not None
        self.tiles, self.encodings, self.frames, self.partitions, slots, readout, coils, _ = problem.samples.shape
        self.lines, self.ky = problem.maps.shape[4], problem.ky
        self.is_2d = 1 // self.partitions
        """1 or 0."""
        self.per_tile = readout - (readout - 1) * self.is_2d
        self.readout = readout // self.per_tile
        """The readout positions within a plane."""
        count = self.tiles * self.per_tile
        self.maps = problem.maps.reshape(count, self.readout, coils, self.partitions, self.lines, 2)
        self.sense = operator(problem.ky, None, self.maps)
        slot_axes = (self.frames, self.encodings, self.partitions, slots)
        self.data = as_kspace(problem.samples).reshape(*slot_axes, count, self.readout, 2, coils)
        still = problem.static.reshape(self.tiles, self.encodings, self.per_tile, -1, self.lines, 2)
        self.still = still.permute(0, 2, 1, 5, 3, 4).flatten(0, 1)[:, None]
        """``(N, 1, V, 2, H, Y)``, the time-averaged images."""

        index = torch.arange(count, device=still.device)
        tile = torch.arange(self.tiles, device=still.device)[:, None].expand(-1, self.per_tile).flatten()
        self.weights, self.noise = (by_slot(each.index_select(0, tile)) for each in (problem.weights, problem.noise))
        """``(T, V, Z, M, N, 1, 1, 1)``."""
        place = index - tile * self.per_tile
        has_lower, has_higher = (place > 0).long(), (place < self.per_tile - 1).long()
        # A plane at the end of a tile takes its one neighbour for both.
        self.lower = index - has_lower + (1 - has_lower) * has_higher
        self.higher = index + has_higher - (1 - has_higher) * has_lower
        self.has_neighbours = (has_lower + has_higher).to(still.dtype) / 2
        self.towards_planes = _towards(self.lower, self.higher, still)
        self.towards_frames = _towards(self.shifted_frames(-1), self.shifted_frames(1), still)

    def shifted_frames(self, step: int) -> Tensor:
        """Return the number of the frame that comes ``step`` after each, round the cycle."""
        period = torch.full((), self.frames, dtype=torch.int64, device=self.ky.device)
        return torch.remainder(torch.arange(self.frames, device=self.ky.device) + (abs(step) * period + step), period)

    def as_tiles(self, images: Tensor) -> Tensor:
        """Reorder ``(N, T, V, parts, H, Y)`` to ``(B, T, V, parts, X Z, Y)``."""
        by_plane = images.reshape(self.tiles, self.per_tile, -1, images.shape[4] * self.lines)
        return by_plane.transpose(1, 2).reshape(
            self.tiles, self.frames, self.encodings, images.shape[3], -1, self.lines
        )


def _towards(lower: Tensor, higher: Tensor, like: Tensor) -> Tensor:
    """Return the matrix that gives the way from each entry to a blend with its two neighbours."""
    index = torch.arange(lower.shape[0], device=like.device)
    own, below, above = ((each[:, None] == index).to(like.dtype) for each in (index, lower, higher))
    return NEIGHBOUR_SHARE * (below + above - 2 * own)
