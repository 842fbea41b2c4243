"""How a scan is cut along the readout into slabs that are solved on their own."""

from dataclasses import dataclass

MAX_TILE_PLANES = 48
MIN_KEPT_PLANES = 4
STRIP_HALO = 6
TILE_BYTES = 2e9
"""Fixed, and not the free memory, so that a result is the same on every machine."""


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
    """Every run of ``width`` positions."""
    width = min(width, readout)
    return [Tile.of(start, start + width) for start in range(readout - width + 1)]


def slabs_with_halo(readout: int, halo: int, plane_bytes: int) -> list[Tile]:
    """For a 3D scan and a model that looks along the readout."""
    return _tiles(readout, halo, min(int(TILE_BYTES // plane_bytes), MAX_TILE_PLANES))


def strips(readout: int, line_bytes: int) -> list[Tile]:
    """For a 2D scan: the whole of it, unless that is large."""
    fits = readout * line_bytes <= 2 * TILE_BYTES
    return _tiles(readout, STRIP_HALO, readout if fits else max(int(TILE_BYTES / 2 // line_bytes), 5 * STRIP_HALO))


def _tiles(readout: int, halo: int, widest: int) -> list[Tile]:
    """As few equally wide tiles as can be, in which a kept position has ``halo`` others on each side."""
    widest = max(widest, 2 * halo + MIN_KEPT_PLANES)
    if readout <= widest:
        return [Tile.of(0, readout)]
    count = -((readout - 2 * halo) // -(widest - 2 * halo))
    step = -((readout - 2 * halo) // -count)
    width = step + 2 * halo
    starts = [min(number * step, readout - width) for number in range(count)]
    bounds = [0, *(start + halo for start in starts[1:]), readout]
    return [Tile(slice(x, x + width), slice(*bounds[number : number + 2])) for number, x in enumerate(starts)]
