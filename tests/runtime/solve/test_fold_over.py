"""Body beyond the field of view leaves no ghosts in the middle of it."""

import numpy as np
import pytest

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import CONSTANTS
from flowinfer.runtime.solve.calibration import is_regular
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import tile_data
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import LabelledTile, Troubles, simulate_tile


def sampling_of(pattern, shape, rate):
    return Sampling.from_mask(sampling_mask(pattern, shape, rate, np.random.default_rng(0)))


def estimated(tile):
    return estimate_maps(tile.samples, tile.sampling, CONSTANTS)


def central_error(tile, maps):
    """Return the relative error of the static images in the middle half of the field of view."""
    data = tile_data(tile.samples, maps, tile.sampling, CONSTANTS)
    truth = tile.seen_through(data).images.mean(1)
    middle = (slice(None), *(slice(size // 4, size - size // 4) for size in tile.sampling.shape[2:]))
    return np.linalg.norm((data.static - truth)[middle]) / np.linalg.norm(truth[middle])


def fat_ring(sampling, seed):
    """Return a slice of 96 lines, in which a ring of fat is ten times as bright as what it surrounds."""
    rng = np.random.default_rng(seed)
    radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, 96), np.linspace(-1.1, 1.1, 48), indexing="ij"))
    images = np.select([radius < 0.15, radius < 0.8, radius < 0.98], [0.5, 0.1, 1]).astype(np.complex64)[
        None, None, None
    ]
    maps = surface_coils(10, images.shape[2:], rng)
    samples = Sense(maps, sampling.shape[2:]).forward(images, sampling)
    return LabelledTile(samples + 0.003 * complex_noise(samples.shape, rng), sampling, maps, images, np.zeros(0))


@pytest.mark.parametrize(("lines", "seed"), [(72, 0), (79, 1), (96, 2)])
def test_folded_fat_leaves_no_stripes_under_regular_sampling(lines, seed):
    tile = fat_ring(sampling_of(Pattern.REGULAR, (1, 4, 1, lines), 3), seed)
    assert central_error(tile, estimated(tile)(slice(None))) < 0.1


def test_separate_reference_lines_unfold_fat_too():
    line = np.arange(72).reshape(1, 1, 1, -1)
    reference, tile = (fat_ring(Sampling.from_mask(mask), 3) for mask in (abs(line - 36) < 12, line % 3 == 0))
    maps = estimate_maps(reference.samples, reference.sampling, CONSTANTS, tile.sampling)(slice(None))
    assert central_error(tile, maps) < 0.15


def test_folded_fat_is_taken_out_of_interleaved_samples():
    tile = fat_ring(sampling_of(Pattern.INTERLEAVED, (1, 8, 1, 72), 8), 4)
    data = tile_data(tile.samples, estimated(tile)(slice(None)), tile.sampling, CONSTANTS)
    left = data.samples - Sense(data.maps).forward(data.static[:, None], tile.sampling)
    assert np.linalg.norm(left) < 0.05 * np.linalg.norm(tile.samples)


@pytest.mark.parametrize("fold_over", [(2, 0), (0, 8)])
@pytest.mark.parametrize(("pattern", "rate"), [(Pattern.REGULAR, 4), (Pattern.KT_GAUSSIAN, 8)])
def test_a_slab_is_unfolded_along_either_axis(pattern, rate, fold_over):
    sampling = sampling_of(pattern, (1, 10, 20, 48), rate)
    tile = simulate_tile(sampling, 3, 10, 40, np.random.default_rng(0), Troubles(fold_over=fold_over))
    maps = estimated(tile)
    unaware = maps.smooth if pattern is Pattern.REGULAR else maps
    assert central_error(tile, maps(slice(None))) < 0.7 * central_error(tile, unaware.in_view(slice(None)))


def test_a_slab_that_does_not_fold_keeps_one_set_of_maps():
    tile = simulate_tile(sampling_of(Pattern.REGULAR, (1, 6, 20, 48), 4), 3, 10, 25, np.random.default_rng(0))
    assert estimated(tile)(slice(None)).shape == tile.maps.shape


def test_maps_do_not_depend_on_the_tiles():
    sampling = sampling_of(Pattern.REGULAR, (1, 4, 12, 36), 2)
    maps = estimated(simulate_tile(sampling, 7, 6, 40, np.random.default_rng(1), Troubles(fold_over=(0, 7))))
    whole = maps(slice(None))
    assert whole.shape[2] > 36
    np.testing.assert_allclose(np.abs(maps(slice(3, 6))), np.abs(whole[..., 3:6]), atol=0.02)


@pytest.mark.parametrize(("coils", "readout", "scale"), [(1, 8, 1), (4, 1, 1), (4, 8, 0), (4, 8, 1e-20), (4, 8, 1e20)])
def test_degenerate_regular_scans_give_unit_maps(coils, readout, scale):
    sampling = sampling_of(Pattern.REGULAR, (1, 2, 1, 48), 3)
    samples = np.float32(scale) * complex_noise((len(sampling.index), coils, readout), np.random.default_rng(0))
    maps = estimate_maps(samples, sampling, CONSTANTS)(slice(None))
    data = tile_data(samples / np.float32(scale or 1), maps, sampling, CONSTANTS)
    np.testing.assert_allclose(np.linalg.norm(data.maps, axis=0), 1, atol=1e-3)
    assert np.isfinite(data.samples).all()


@pytest.mark.parametrize("pattern", [Pattern.REGULAR, Pattern.INTERLEAVED, Pattern.KT_GAUSSIAN, Pattern.FULL])
def test_only_lines_that_every_frame_skips_count_as_regular(pattern):
    assert is_regular(sampling_of(pattern, (2, 12, 1, 64), 3)) == (pattern is Pattern.REGULAR)
