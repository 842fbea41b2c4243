"""How scans are cut along the readout."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowinfer.runtime.solve import tiles

READOUTS, BYTES = st.integers(1, 600), st.integers(10**4, 10**9)


def times_kept(cut, readout):
    counts = np.zeros(readout, int)
    for tile in cut:
        assert 0 <= tile.read.start <= tile.kept.start < tile.kept.stop <= tile.read.stop <= readout
        counts[tile.kept] += 1
    return counts


@given(READOUTS, BYTES, st.integers(6, 20))
def test_small_tiles_share_one_plane_and_keep_within_their_limits(readout, plane_bytes, most_planes):
    cut = tiles.small_tiles(readout, plane_bytes, most_planes)
    assert times_kept(cut, readout).min() == 1
    for first, second in pairwise(cut):
        assert second.read.start == first.read.stop - 1
        assert first.width - 1 <= second.width <= first.width
        assert second.width >= 3
    assert cut[0].width <= min(most_planes, max(tiles.MIN_SMALL_TILE_PLANES, tiles.SMALL_TILE_BYTES / plane_bytes))


@given(READOUTS, BYTES)
def test_small_strips_keep_each_position_once_with_a_halo(readout, line_bytes):
    cut = tiles.small_strips(readout, line_bytes)
    assert (times_kept(cut, readout) == 1).all()
    assert (len(cut) > 1) == (readout >= 2 * tiles.MIN_STRIP)
    for first, second in pairwise(cut):
        assert first.read.stop - first.kept.stop >= tiles.STRIP_HALO
        assert second.kept.start - second.read.start >= tiles.STRIP_HALO
        assert first.width <= max(tiles.MIN_STRIP, tiles.SMALL_TILE_BYTES / line_bytes)
