"""Jets beyond the VENC of 100 cm/s are unwrapped, or else marked. Their walls cut through voxels, as real ones do."""

import numpy as np
import pytest
from support import from_images

from flowinfer.runtime import Geometry, KSpace, flow_through_plane, reconstruct
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.flow.corrections.hollows import hollow_cores
from flowinfer.runtime.writers.flow_h5 import read_result, write_result
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask

SIZE, FINE = 32, 3
DISTANCE = np.hypot(*(np.indices((FINE * SIZE,) * 2) / FINE - 15.8)) / 5
GEOMETRY = Geometry((2.0, 2.0, 2.0))
SHARP, BLUNT, PLUG = 2, 8, 1000


def coarse(values):
    return values.reshape(*values.shape[:-2], SIZE, FINE, SIZE, FINE).mean((-3, -1))


LUMEN = coarse(DISTANCE < 1) == 1


def beat(frames, forward, backward=0):
    time = (np.arange(frames) + 0.3) / frames
    return np.where(time < 0.4, forward * np.sin(np.pi * time / 0.4), -backward * np.sin(np.pi * (time - 0.4) / 0.6))


def jet(course, power, tissue=0.5, slices=1):
    """Images ``(2, T, Z, Y, X)``, and the true velocity."""
    velocity = np.multiply.outer(np.outer(course, np.ones(slices)), 1 - np.minimum(DISTANCE, 1) ** power)
    images = np.where(DISTANCE < 1, 1, tissue) * np.exp(1j * np.pi * np.stack([0 * velocity, velocity]) / 100)
    return coarse(images), coarse(velocity)


def measured(images, noise=0.04):
    scan = from_images(images + noise * complex_noise(images.shape, np.random.default_rng(0)), GEOMETRY)
    return reconstruct(scan, venc=100, directions="FH", model="zero-filled")


def wrong_share(result, velocity):
    return (np.abs(result.velocity[0] - velocity) > 100).any(0)[:, LUMEN].mean()


@pytest.mark.parametrize("power", [SHARP, BLUNT, PLUG])
@pytest.mark.parametrize(
    ("course", "options", "noise"),
    [
        (beat(20, 190), {}, 0.04),
        (beat(12, 190), {}, 0.04),
        (beat(30, -240), {}, 0.12),
        (beat(16, 190), {"slices": 5}, 0.08),
        (beat(20, 190), {"tissue": 0}, 0.04),
        (beat(20, 70, 190), {}, 0.04),
        (beat(24, 190, 130), {}, 0.04),
    ],
    ids=["forward", "12 frames", "noisy", "3D", "in air", "regurgitant", "both ways"],
)
def test_a_jet_is_unwrapped(course, options, noise, power):
    images, velocity = jet(course, power, **options)
    assert wrong_share(measured(images, noise), velocity) < 0.03


def test_a_ring_of_wraps_shows_a_jet_of_few_frames():
    images, velocity = jet(beat(8, 190), 6)
    assert wrong_share(measured(images), velocity) < 0.03


def test_a_jet_that_was_unwrapped_with_certainty_is_not_marked():
    result = measured(jet(beat(20, 190), BLUNT)[0])
    assert result.unresolved_wraps is None
    assert not result.remarks.warnings


@pytest.mark.parametrize("power", [SHARP, BLUNT, PLUG])
@pytest.mark.parametrize("frames", [1, 3, 6, 12, 30])
def test_flow_below_the_venc_is_left_alone(frames, power):
    result = measured(jet(beat(frames, 88, 50), power)[0])
    assert result.wraps is None


def test_what_cannot_be_unwrapped_is_marked_stored_and_warned_of(tmp_path):
    images, velocity = jet(beat(8, 190), PLUG)
    result = measured(images)
    assert wrong_share(result, velocity) > 0.9
    assert result.unresolved_wraps[0, LUMEN].all()
    assert not result.unresolved_wraps[0, coarse(DISTANCE) > 1.2].any()
    assert "may still be aliased" in result.remarks.warnings[0]
    write_result(result, tmp_path)
    stored = read_result(tmp_path / "flow.h5")
    np.testing.assert_array_equal(stored.unresolved_wraps, result.unresolved_wraps)
    assert stored.corrections[-1].unresolved_voxels == result.unresolved_wraps.sum()


@pytest.mark.parametrize("slices", [1, 5])
@pytest.mark.parametrize("power", [4, BLUNT])
@pytest.mark.parametrize("course", [[0, 208, 231, 49, 0, 0, 0, 0], [198, 198, 0, 0, 0, 0], [0, -175, -175, 0, 0, 0]])
def test_a_jet_that_aliases_to_a_slow_phase_is_unwrapped_or_marked(course, power, slices):
    images, velocity = jet(course, power, slices=slices)
    result = measured(images)
    is_wrong = (np.abs(result.velocity[0] - velocity) > 100).any(0)
    if result.unresolved_wraps is not None:
        is_wrong &= ~result.unresolved_wraps
    assert is_wrong[:, coarse(DISTANCE) < 0.5].mean() < 0.05


@pytest.mark.parametrize("axis", range(3))
def test_a_hollow_is_found_in_a_jet_along_any_axis_but_not_in_a_true_ring_of_flow(axis):
    def cores(velocity):
        encoded = np.moveaxis(np.stack([coarse(np.exp(1j * np.pi * velocity / 100))] * 4), 0, axis)
        return hollow_cores(np.angle(encoded), np.ones(encoded.shape), encoded, np.ones(encoded.shape, bool))

    assert np.moveaxis(cores(200 * (1 - np.minimum(DISTANCE, 1) ** BLUNT)), axis, 0)[:, 15, 15].all()
    assert not cores(90 * np.exp(-(((DISTANCE - 1.2) / 0.5) ** 2))).any()


@pytest.mark.parametrize(("frames", "power", "is_warned"), [(8, PLUG, True), (8, BLUNT, False), (20, PLUG, False)])
def test_plug_flow_in_few_frames_is_warned_of_as_it_can_alias_without_a_trace(frames, power, is_warned):
    result = measured(jet(beat(frames, 50), power)[0])
    flow = flow_through_plane(result, (result.affine @ (16, 16, 0, 1))[:3])
    assert any("no trace" in line for line in flow.warnings) == is_warned


def test_aliasing_is_stated_only_beside_the_numbers_that_it_touches():
    result = measured(np.concatenate([jet(beat(8, peak), PLUG)[0] for peak in (190, 60)], -1))
    for column, count in ((16, 1), (48, 0)):
        flow = flow_through_plane(result, (result.affine @ (column, 16, 0, 1))[:3], snap=False)
        assert sum("may still be aliased" in line for line in flow.warnings) == count


@pytest.mark.parametrize("power", [BLUNT, PLUG])
def test_a_blunt_jet_through_the_default_model(power):
    images, velocity = jet(beat(16, 190), power)
    rng = np.random.default_rng(0)
    kspace = to_kspace(images[:, :, None] * surface_coils(8, (1, SIZE, SIZE), rng))
    kspace += 0.03 * complex_noise(kspace.shape, rng)
    mask = sampling_mask("kt-gaussian", (2, 16, 1, SIZE), 3, rng)
    result = reconstruct(KSpace(kspace.astype(np.complex64), mask, frame_ms=50), venc=100, directions="FH")
    assert result.solution.model == "default"
    assert result.velocity[0][..., LUMEN].sum() == pytest.approx(velocity[..., LUMEN].sum(), rel=0.05)
