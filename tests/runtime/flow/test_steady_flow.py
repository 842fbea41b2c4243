"""The background fit keeps steady flow, and still removes offsets. Velocities are in cm/s, at a VENC of 100."""

import numpy as np
import pytest
from support import from_images, simulate

from flowinfer.runtime import flow_through_plane, reconstruct

SIZE = 48
Y, X = (np.indices((SIZE, SIZE)) + 0.5) / SIZE - 0.5
OFFSET = 1 + X - 0.8 * Y + 2 * Y * Y
PROFILES = {
    "laminar": lambda r: 1 - r**2,
    "flattened": lambda r: 1 - r**4,
    "turbulent": lambda r: np.abs(1 - r) ** (1 / 7),
    "plug": np.ones_like,
}
BATH = np.hypot(Y, X) < 0.48
PULSE = np.array([0, 0.6, 1, 0.6, 0.1, 0, 0, 0])[:, None, None, None]


def tubes(profile, *places):
    """The velocity of tubes at ``(y, x, radius, peak)``, and their lumen."""
    velocity, lumen = np.zeros(X.shape), np.zeros(X.shape, bool)
    for y, x, radius, peak in places:
        distance = np.hypot(Y - y, X - x) / radius
        velocity += (distance < 1) * peak * PROFILES[profile](distance)
        lumen |= distance < 1
    return velocity, lumen


def measured(velocity, magnitude, frames=8, slices=1, **options):
    phase = np.broadcast_to(np.pi * velocity / 100, (frames, slices, SIZE, SIZE))
    noise = np.random.default_rng(0).normal(0, 0.015, (2, *phase.shape, 2)) @ [1, 1j]
    images = magnitude * np.exp(1j * np.stack([0 * phase, phase])) + noise
    return reconstruct(from_images(images), venc=100, directions="FH", model="zero-filled", **options)


def error_in(region, result, velocity):
    return abs((result.velocity[0] - velocity)[..., region].mean())


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    ("places", "frames", "slices"),
    [
        ([(0, 0, 0.23, 66)], 8, 1),
        ([(0, 0, 0.45, 12)], 3, 1),
        ([(0, 0, 0.3, 20)], 4, 6),
        ([(-0.2, -0.2, 0.2, 15), (0.2, 0.2, 0.25, -20)], 8, 1),
    ],
    ids=["fast", "wide and slow", "3D", "there and back"],
)
def test_steady_flow_in_air_is_kept(profile, places, frames, slices):
    velocity, lumen = tubes(profile, *places)
    result = measured(velocity, lumen, frames, slices)
    for way in (velocity > 0, velocity < 0):
        if way.any():
            assert error_in(way, result, velocity) < 0.2
    assert "was not corrected" in result.remarks.warnings[0]


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    ("places", "frames", "slices"),
    [
        ([(0.1, 0, 0.15, 12)], 1, 1),
        ([(0, 0, 0.35, 40)], 8, 1),
        ([(0, 0, 0.33, 20)], 3, 6),
        ([(-0.2, 0, 0.17, 30), (0.2, 0, 0.17, 60)], 2, 1),
    ],
    ids=["one frame", "wider than the bath", "3D", "two tubes"],
)
def test_a_bath_gives_the_offset_of_the_tubes_in_it(profile, places, frames, slices):
    velocity, lumen = tubes(profile, *places)
    result = measured(velocity + 4 * OFFSET, np.where(lumen, 1, 0.5 * BATH), frames, slices)
    assert error_in(lumen, result, velocity) < 0.6
    assert not result.remarks.warnings


@pytest.mark.parametrize("profile", PROFILES)
def test_tissue_beside_a_wider_tube_gives_its_offset(profile):
    velocity, lumen = tubes(profile, (0, 0.2, 0.28, 30))
    result = measured(velocity + 3 + 2 * X - 3 * Y, np.where(lumen, 1, 0.5 * (X < -0.1)))
    assert error_in(lumen, result, velocity) < 0.6


@pytest.mark.parametrize("profile", PROFILES)
def test_a_pulsing_tube_does_not_make_a_steady_one_static(profile):
    steady, lumen = tubes(profile, (0, 0.15, 0.3, 20))
    pulsing, other = tubes("laminar", (0, -0.35, 0.1, 80))
    assert error_in(lumen, measured(steady + PULSE * pulsing, lumen | other), steady) < 0.2


@pytest.mark.parametrize("size", [3, 15, 45])
def test_a_patients_offset_is_removed_despite_veins_fold_over_and_ghosts(size):
    artery, lumen = tubes("flattened", (0, 0.1, 0.08, 80))
    veins = tubes("flattened", (0.1, -0.2, 0.1, 10), (-0.2, -0.1, 0.07, -20))[0]
    folded = np.where(Y > 0.35, 1 + X - 0.8 * (Y - 1) + 2 * (Y - 1) ** 2, OFFSET)
    ghosts = 0.1 * np.roll(artery, 12, 0) * PULSE
    result = measured(PULSE * artery + veins + ghosts + size * folded, np.abs(X) < 0.45)
    assert error_in(lumen, result, PULSE * artery) < 0.4
    assert error_in(veins > 0, result, veins) < 0.4


@pytest.mark.parametrize(("peak", "offset"), [(0, 5), (120, 5), (120, 40)])
def test_the_simulators_offset_is_removed(peak, offset):
    scan, truth = simulate(matrix=(48, 40, 1), frames=8, pattern="full", rate=1, peak_cm_s=peak, offset_cm_s=offset)
    error = (reconstruct(scan).velocity - truth.velocity).mean(1)
    assert np.abs(error[:, truth.roi].mean(1)).max() < 0.7


@pytest.mark.parametrize("order", [0, 1, 3])
def test_the_order_that_was_asked_for_is_fitted(order):
    artery, lumen = tubes("laminar", (0, 0, 0.1, 80))
    result = measured(PULSE * artery + 5, BATH, background=order)
    assert result.corrections[1].order == order
    assert error_in(lumen, result, PULSE * artery) < 0.3


def test_the_noise_round_a_thin_tube_is_no_signal():
    velocity, lumen = tubes("laminar", (0, 0, 0.045, 50))
    assert lumen.mean() < 0.01
    mask = measured(velocity, 0.4 * lumen, frames=16).mask[0]
    assert mask[lumen].all()
    assert mask[~lumen].mean() < 0.02


def test_the_flow_phantom(test_data):
    result = reconstruct(test_data / "mishaps" / "steady-flow.h5")
    volume_ml = flow_through_plane(result, (0, 0, 0), 27.6).summary()["net_volume_ml"]
    assert abs(volume_ml) == pytest.approx(897, rel=0.02)
