"""Signs, axes and units, on k-space made here by plain FFTs."""

from dataclasses import replace

import numpy as np
import pytest
from support import with_header

from flowinfer.runtime import FlowError, Geometry, KSpace, reconstruct
from flowinfer.runtime.settings import Settings

READ, PHASE, SLICE = np.array([0, 0.6, 0.8]), np.array([0, -0.8, 0.6]), np.array([-1.0, 0, 0])
"""Left-handed, as Siemens writes them."""
GEOMETRY = Geometry((2.0, 3.0, 5.0), np.stack([READ, PHASE, SLICE]), np.array([10.0, -20, 30]))
VELOCITY_LPS = np.array([20.0, -45, 60])
SHAPE, SPOT = (5, 8, 7), (1, 6, 2)
L, P, S = np.eye(3)


def moving_spot(vectors, venc):
    """One bright voxel that moves, in a still and dimmer block."""
    images = np.full((1 + len(vectors), 1, 1, *SHAPE), 0.3, complex)
    images[(slice(None), 0, 0, *SPOT)] = np.exp(1j * np.pi * np.r_[0, np.dot(vectors, VELOCITY_LPS) / venc])
    axes = (3, 4, 5)
    kspace = np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(images * np.exp(2.5j), axes), axes=axes, norm="ortho"), axes)
    return KSpace(kspace, mask=np.ones(SHAPE[:2], bool), geometry=GEOMETRY)


@pytest.mark.parametrize(
    ("directions", "vectors", "venc"),
    [
        ("read,phase,slice", [READ, PHASE, SLICE], [100]),
        (" Slice; -READ , + phase", [SLICE, -READ, PHASE], [80, 120, 150]),
        ("FH,AP,RL", [S, P, L], [100]),
        ("lr -pa hf", [-L, P, -S], [90, 100, 110]),
        ("read,RL,AP", [READ, L, P], [100]),
    ],
)
def test_three_directions_give_patient_axes(directions, vectors, venc):
    result = reconstruct(moving_spot(vectors, np.array(venc)), directions=directions, venc=venc)
    expected = np.zeros((3, 1, *SHAPE))
    expected[(slice(None), 0, *SPOT)] = VELOCITY_LPS
    np.testing.assert_allclose(result.velocity, expected, atol=0.01)
    np.testing.assert_array_equal(result.directions, np.eye(3))


def test_one_direction_gives_that_component_at_the_right_place():
    result = reconstruct(moving_spot([-PHASE], 100), directions="-phase", venc=100)
    assert result.velocity[(0, 0, *SPOT)] == pytest.approx(-PHASE @ VELOCITY_LPS, abs=0.01)
    np.testing.assert_allclose(result.directions, [-PHASE], atol=1e-6)
    z, y, x = np.unravel_index(result.magnitude[0].argmax(), SHAPE)
    position = GEOMETRY.centre_mm + (2 - 3) * 2 * READ + (6 - 4) * 3 * PHASE + (1 - 2) * 5 * SLICE
    np.testing.assert_allclose(result.affine @ (x, y, z, 1), [*position, 1], atol=1e-4)
    assert result.magnitude.max() == pytest.approx(1, rel=1e-4)


def test_directions_none_gives_images_only():
    result = reconstruct(moving_spot([READ, PHASE], 100), directions="none")
    assert result.images.shape[0] == 3
    assert result.velocity.shape == (0, 1, *SHAPE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "add --venc CM_S --directions read,phase,slice"),
        ({"venc": 100}, "add --directions"),
        ({"directions": "RL,AP,FH"}, "add --venc"),
        ({"venc": "100,100", "directions": "RL,AP,FH"}, "2 value.*--venc"),
        ({"venc": 100, "directions": "RL"}, "1 value.*--directions"),
        ({"venc": 100, "directions": "RL,slice,FH"}, "one plane"),
    ],
)
def test_nothing_is_guessed(settings, message):
    with pytest.raises(FlowError, match=message):
        reconstruct(moving_spot([L, P, S], 100), **settings)


def test_a_venc_for_the_first_direction_is_not_taken_for_all(scan):
    with pytest.raises(FlowError, match="only the first direction"):
        reconstruct(with_header(scan, "VENC_1", "Other"))


def test_an_option_overrides_the_header_and_says_so(scan, result):
    halved = reconstruct(scan, venc=75)
    np.testing.assert_allclose(halved.velocity, result.velocity / 2, atol=1e-3)
    assert "the header states 150" in " ".join(halved.attributes["warnings"])


def test_without_an_orientation_image_axes_are_those_of_the_affine():
    without = replace(moving_spot([L, P, S], 100), geometry=Geometry(axes=np.zeros((3, 3))))
    result = reconstruct(without, venc=100, directions="read,phase,slice")
    np.testing.assert_allclose(result.velocity[:, 0, *SPOT], VELOCITY_LPS, atol=0.01)
    np.testing.assert_array_equal(result.affine[:3, :3], np.eye(3))
    assert "no orientation" in result.remarks.warnings[0]


@pytest.mark.parametrize(
    "values", [{"venc": v} for v in ("0", "-5", "nan", "fast", "")] + [{"directions": "up"}, {"vnec": 1}]
)
def test_bad_settings_are_refused(values):
    with pytest.raises(FlowError):
        Settings().updated(values)


def test_a_bare_array_in_any_memory_order():
    kspace = np.asfortranarray(moving_spot([S], 100).data, np.complex64)
    assert reconstruct(kspace, directions="FH", venc=100).velocity[(0, 0, *SPOT)] == pytest.approx(60, abs=0.01)
