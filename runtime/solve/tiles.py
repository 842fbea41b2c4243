"""How a scan is cut along the readout into tiles that are solved on their own."""

import math
from dataclasses import dataclass
from itertools import pairwise

MIN_KEPT_PLANES = 4
STRIP_HALO = 6
MIN_STRIP = 5 * STRIP_HALO
TILE_BYTES = 2e9
"""This is fixed, and not the free memory, so that a result is the same on every machine."""
SMALL_TILE_BYTES = 6e8
MIN_SMALL_TILE_PLANES = 5
"""Narrower tiles would repeat too much of the work."""


@dataclass(frozen=True)
class Tile:
    read: slice
    """The readout positions that are solved together."""
    kept: slice
    """Those of them whose images are used."""

    @classmethod
    def of(cls, start: int, stop: int) -> "Tile":
        return cls(slice(start, stop), slice(start, stop))

    @property
    def width(self) -> int:
        return self.read.stop - self.read.start

    @property
    def inner(self) -> slice:
        """``kept``, counted from the start of the tile."""
        return slice(self.kept.start - self.read.start, self.kept.stop - self.read.start)


def windows(readout: int, width: int) -> list[Tile]:
    """Return every run of ``width`` positions."""
    width = min(width, readout)
    return [Tile.of(start, start + width) for start in range(readout - width + 1)]


def tiles_with_halo(readout: int, halo: int, plane_bytes: int, most_planes: int) -> list[Tile]:
    """Cut a 3D scan for a model that looks along the readout."""
    return _tiles(readout, halo, min(int(TILE_BYTES // plane_bytes), most_planes))


def small_tiles(readout: int, plane_bytes: int, most_planes: int) -> list[Tile]:
    """Cut a 3D scan into tiles whose last plane is the next one's first. The wider tiles come first.

    The mean of that plane's two estimates has seen both its neighbours, for half the price of a halo.
    """
    widest = max(min(int(SMALL_TILE_BYTES // plane_bytes), most_planes), MIN_SMALL_TILE_PLANES)
    if readout <= widest:
        return [Tile.of(0, readout)]
    count = _even_count(readout - 1, widest - 1)
    step, wider = divmod(readout - 1, count)
    ends = [number * step + min(number, wider) for number in range(count + 1)]
    return [Tile.of(first, last + 1) for first, last in pairwise(ends)]


def small_strips(readout: int, line_bytes: int) -> list[Tile]:
    """Cut a 2D scan into at least two strips, unless it is narrow. Cores share strips better than one network."""
    if readout < 2 * MIN_STRIP:
        return [Tile.of(0, readout)]
    inner, widest = readout - 2 * STRIP_HALO, max(int(SMALL_TILE_BYTES // line_bytes), MIN_STRIP)
    count = _even_count(inner, widest - 2 * STRIP_HALO)
    return _tiles(readout, STRIP_HALO, math.ceil(inner / count) + 2 * STRIP_HALO)


def _even_count(total: int, most_each: int) -> int:
    """Return the fewest parts that hold ``total``, as an even number, which cores can share."""
    return 2 * math.ceil(total / most_each / 2)


def strips(readout: int, line_bytes: int) -> list[Tile]:
    """Cut a 2D scan into strips if it is large, and otherwise leave it whole."""
    fits = readout * line_bytes <= 2 * TILE_BYTES
    return _tiles(readout, STRIP_HALO, readout if fits else max(int(TILE_BYTES / 2 // line_bytes), MIN_STRIP))


def _tiles(readout: int, halo: int, widest: int) -> list[Tile]:
    """Return as few equally wide tiles as can be, in which a kept position has ``halo`` others on each side."""
    widest = max(widest, 2 * halo + MIN_KEPT_PLANES)
    if readout <= widest:
        return [Tile.of(0, readout)]
    count = math.ceil((readout - 2 * halo) / (widest - 2 * halo))
    step = math.ceil((readout - 2 * halo) / count)
    width = step + 2 * halo
    starts = [min(number * step, readout - width) for number in range(count)]
    bounds = [0, *(start + halo for start in starts[1:]), readout]
    return [Tile(slice(x, x + width), slice(*bounds[number : number + 2])) for number, x in enumerate(starts)]
