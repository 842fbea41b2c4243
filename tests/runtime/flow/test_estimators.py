"""Peaks in noise and volumes at a blurred wall, in vessels of 2 mm voxels whose flow is known by formula."""

from dataclasses import replace

import numpy as np
import pytest
from analytic_vessels import CYCLE_MS, LUNG, TISSUE, artery, axial

from flowinfer.runtime import flow_through_mask, flow_through_plane

SIZE, FINE = 24, 6
WAVE = artery() / artery().max()
ROWS, COLUMNS = np.indices((SIZE, SIZE)) - 11.8
CENTRE_MM = (23.6, 23.6, 0)


@pytest.fixture(scope="module")
def vessel_of():
    """Return a function that makes a result from the images ``(T, Z, Y, X)`` of magnitude and velocity."""
    template = axial([])

    def make(magnitude, velocity, noise_cm_s):
        return replace(
            template,
            magnitude=magnitude.astype(np.float32),
            mask=magnitude.mean(0) > 0.12,
            velocity=velocity[None].astype(np.float32),
            velocity_noise_cm_s=np.array([noise_cm_s]),
            affine=np.diag([2.0, 2, 2, 1]),
        )

    return make


def peak_error(vessel_of, profile_cm_s, noise_cm_s, slices):
    """The mean relative error of the peak over some draws of the noise, against the fastest voxel without noise."""
    velocity = np.multiply.outer(np.outer(WAVE, np.ones(slices)), profile_cm_s)
    magnitude = np.where(np.hypot(ROWS, COLUMNS) < 5, 1, TISSUE) * np.ones_like(velocity)
    peaks = []
    draws = np.random.default_rng(0).standard_normal((3, *velocity.shape))
    for noise in (*draws, *-draws):
        result = vessel_of(magnitude, velocity + noise_cm_s * noise, noise_cm_s)
        flow = flow_through_plane(result, np.add(CENTRE_MM, (0, 0, slices - 1)))
        peaks.append(flow.summary()["peak_velocity_cm_s"])
    return np.mean(peaks) / profile_cm_s.max() - 1


@pytest.mark.parametrize("slices", [1, 5])
@pytest.mark.parametrize("power", [2, 4])
def test_noise_does_not_raise_the_peak(power, slices, vessel_of):
    # The fastest voxel of the blunter profile reads 14% high in this noise.
    profile_cm_s = 100 * np.maximum(1 - (np.hypot(ROWS, COLUMNS) / 5) ** power, 0)
    assert peak_error(vessel_of, profile_cm_s, 8, slices) == pytest.approx(0, abs=0.05)
    assert peak_error(vessel_of, profile_cm_s, 0, slices) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("slices", [1, 5])
@pytest.mark.parametrize("off_voxels", [0, 2])
def test_a_jet_two_voxels_wide_keeps_its_peak(off_voxels, slices, vessel_of):
    jet_cm_s = 200 * np.exp(-(ROWS**2 + (COLUMNS - off_voxels) ** 2) / 1.5)
    profile_cm_s = (90 + jet_cm_s) * (np.hypot(ROWS, COLUMNS) < 5)
    assert peak_error(vessel_of, profile_cm_s, 8, slices) == pytest.approx(0, abs=0.02)


def test_a_mask_that_moves_counts_only_each_frames_own_voxels(vessel_of):
    velocity = np.broadcast_to(np.where(COLUMNS > 0, 100.0, 40.0), (len(WAVE), 1, SIZE, SIZE))
    mask = np.stack([(COLUMNS > 0) == (frame == 3) for frame in range(len(WAVE))])
    flow = flow_through_mask(vessel_of(np.ones_like(velocity), velocity, 3), mask)
    np.testing.assert_allclose(flow.peak_velocities_cm_s, np.where(np.arange(len(WAVE)) == 3, 100, 40), atol=0.5)


def scanned(fine_images, blur_voxels):
    """Cut k-space to the grid of the scan, which rings, and blur as a reconstruction does."""
    cycles = np.fft.fftfreq(SIZE, 1 / SIZE).astype(int)
    window = np.exp(-2 * (np.pi * blur_voxels / SIZE) ** 2 * (cycles**2 + cycles[:, None] ** 2))
    return np.fft.ifft2(np.fft.fft2(fine_images)[..., cycles[:, None], cycles] * window) / FINE**2


@pytest.mark.parametrize("around", [LUNG, TISSUE])
@pytest.mark.parametrize("blur_voxels", [0, 0.6])
@pytest.mark.parametrize(("radius_voxels", "tolerance"), [(2, 0.07), (3.2, 0.03), (6, 0.01)])
@pytest.mark.parametrize("power", [2, 8])
def test_partial_volume_does_not_change_the_volume(power, radius_voxels, tolerance, blur_voxels, around, vessel_of):
    distance = np.hypot(*(np.indices((FINE * SIZE,) * 2) / FINE - 11.8)) / radius_voxels
    velocity = np.multiply.outer(110 * WAVE[:, None], np.maximum(1 - distance**power, 0))
    still = scanned(np.where(distance < 1, 1, around), blur_voxels)
    moving = scanned(np.where(distance < 1, 1, around) * np.exp(1j * np.pi * velocity / 150), blur_voxels)
    magnitude = np.sqrt((np.abs(still) ** 2 + np.abs(moving) ** 2) / 2)
    result = vessel_of(magnitude, np.angle(moving * still.conj()) * 150 / np.pi, 1)
    volume_ml = velocity.mean(0).sum() * (0.2 / FINE) ** 2 * CYCLE_MS / 1000
    assert flow_through_plane(result, CENTRE_MM).summary()["net_volume_ml"] == pytest.approx(volume_ml, rel=tolerance)
