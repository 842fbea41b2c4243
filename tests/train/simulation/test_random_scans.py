"""The random bodies and scans that models are trained on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.fourier import resize_centred
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import TileData
from flowinfer.train.simulation.body.canvas import Canvas
from flowinfer.train.simulation.body.volume import random_volume
from flowinfer.train.simulation.random_scan import TISSUE_MAGNITUDE, Troubles, simulate_tile, training_tile
from flowinfer.train.simulation.variety import Variety


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_any_seed_gives_a_finite_tile_with_samples_of_every_encoding(seed, readout):
    tile = training_tile(2000, Variety(readout=readout, share_troubled=0.7), np.random.default_rng(seed), may_fold=True)
    assert tile.samples.dtype == np.complex64
    assert np.isfinite(tile.samples).all()
    assert tile.sampling.mask.any((1, 2, 3)).all()


@pytest.mark.parametrize("shape", [(6, 9, 3), (1, 8, 5)])
def test_band_limiting_keeps_a_slow_wave_where_it_is(shape):
    canvas = Canvas(1, shape, np.random.default_rng(0))
    wave = np.exp(2j * np.pi * 2 * canvas.points[1] / shape[1]).astype(np.complex64)
    expected = np.exp(2j * np.pi * 2 * np.arange(shape[1]) / shape[1])[:, None]
    np.testing.assert_allclose(canvas.voxels(wave), np.broadcast_to(expected, shape), atol=1e-5)


def test_neighbouring_planes_are_alike_but_are_no_copies():
    likeness = []
    for seed in range(8):
        volume = random_volume(4, 6, (14, 20, 6), np.random.default_rng(seed))
        flow = flow_phase(volume.images) * volume.vessels
        likeness.append([np.corrcoef(flow[..., 0].ravel(), flow[..., x].ravel())[0, 1] for x in (1, 5)])
    near, far = np.median(likeness, 0)
    assert 0.8 < near < 0.995
    assert far < near - 0.1


def test_repeated_samples_have_less_noise():
    mask = np.ones((2, 6, 8, 20), bool)
    repeats = np.where(np.arange(mask.size) % 2, np.float32(9), np.float32(1))
    tile = simulate_tile(Sampling(mask.shape, np.flatnonzero(mask), repeats), 2, 4, 10, np.random.default_rng(0))
    noise = tile.samples - Sense(tile.maps).forward(tile.images, tile.sampling)
    assert [noise[::2].std(), 3 * noise[1::2].std()] == pytest.approx([TISSUE_MAGNITUDE / 10] * 2, rel=0.05)


def test_the_target_of_a_folded_tile_is_what_a_full_scan_of_it_shows():
    sampling = Sampling.from_mask(np.ones((2, 3, 7, 12), bool))
    tile = simulate_tile(sampling, 2, 6, 1e6, np.random.default_rng(0), Troubles(fold_over=(1, 3)))
    maps = resize_centred(tile.maps, (7, 12), (1, 2))
    seen = tile.seen_through(TileData(tile.samples, sampling, maps, tile.images[:, 0]))
    np.testing.assert_allclose(seen.images, Sense(maps).adjoint(tile.samples, sampling), atol=1e-4)
