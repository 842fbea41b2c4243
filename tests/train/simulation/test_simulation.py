import numpy as np
import pytest

from flowinfer.train.simulation.aorta import Aorta
from flowinfer.train.simulation.aorta_scan import standard_geometry
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern


def mask_of(pattern, rate, shape=(2, 16, 20, 96)):
    """By default on the plane of the challenge's demonstration case."""
    return sampling_mask(pattern, shape, rate, np.random.default_rng(0))


@pytest.mark.parametrize(("rate", "coverage"), [(10, 0.83), (50, 0.27)])
def test_kt_gaussian_covers_the_plane_as_the_challenges_masks_do(rate, coverage):
    mask = mask_of(Pattern.KT_GAUSSIAN, rate)
    assert (mask.sum((2, 3)) == 20 * 96 // rate).all()
    assert mask[0].any(0).mean() == pytest.approx(coverage, abs=0.02)
    assert mask[:, :, 10, 48].all()
    assert (mask[0] == mask[1]).all()


def test_encodings_can_have_their_own_masks():
    mask = mask_of(Pattern.KT_GAUSSIAN_PER_ENCODING, 20)
    assert (mask[0] & mask[1]).sum() < 0.3 * mask[0].sum()


def test_interleaved_frames_take_each_point_once():
    assert (mask_of(Pattern.INTERLEAVED, 8)[:, :8].sum(1) == 1).all()


def test_regular_sampling_has_calibration_lines():
    lines = np.flatnonzero(mask_of(Pattern.REGULAR, 3, (1, 1, 1, 96)))
    assert set(lines) == {*range(0, 96, 3), *range(36, 61)}


def test_the_aorta_carries_a_physiological_stroke_volume():
    geometry = standard_geometry((140, 100, 1))
    aorta = Aorta((1, 100, 140), geometry, 120, np.random.default_rng(0))
    mean_cm_s = np.mean([aorta.velocity_cm_s(time_ms)[2, 0] for time_ms in range(0, 900, 30)], 0)
    ascending_ml, descending_ml = (0.9 * 0.2 * 0.2 * half.sum() for half in np.split(mean_cm_s, 2))
    assert 50 < ascending_ml < 120
    assert -ascending_ml < descending_ml < -0.5 * ascending_ml
