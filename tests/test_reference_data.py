"""Data that other people and programs made."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest
from reference_cases import IN_VIVO_VENC_CM_S, in_vivo_scan, peak_flow_errors, score_thorax

from flowinfer.runtime import reconstruct
from flowinfer.train.simulation.protocol import Pattern

GENERATOR = "ismrmrd_generate_cartesian_shepp_logan"


def test_thorax_with_estimated_maps(test_data):
    result = reconstruct(test_data / "thorax" / "scan.h5")
    scores, _ = score_thorax(result.images, test_data)
    assert scores.relative_error <= 0.14
    assert scores.slope == pytest.approx(1, abs=0.05)

    truth = np.load(test_data / "thorax" / "truth.npz")
    images = truth["images_in_roi"]
    read, phase, through = np.angle(images[1:] * images[0].conj()) * 150 / np.pi
    # The slab is sagittal: read runs to the head, phase to the back and slice to the right.
    for found, true in zip(result.velocity[:, :, truth["roi"]], (-through, phase, read), strict=True):
        assert np.corrcoef(found.ravel(), true.ravel())[0, 1] > 0.7
    feet_end = result.velocity[2, 4, ..., :10][truth["roi"][..., :10]]
    assert np.median(feet_end) < -50


@pytest.mark.parametrize(
    ("pattern", "seed"),
    [
        pytest.param(
            Pattern.KT_GAUSSIAN, 0, marks=pytest.mark.xfail(strict=True, reason="the ascending aorta is 5.5% too high")
        ),
        (Pattern.KT_GAUSSIAN, 1),
        (Pattern.KT_GAUSSIAN, 2),
        (Pattern.INTERLEAVED, 0),
    ],
)
def test_in_vivo_peak_flow(pattern, seed, test_data):
    scan, velocity = in_vivo_scan(test_data, pattern, 8, seed)
    errors = peak_flow_errors(reconstruct(scan, venc=IN_VIVO_VENC_CM_S, directions="slice"), velocity)
    assert errors == pytest.approx({"ascending": 0, "descending": 0}, abs=0.05)


def test_siemens_spheres_are_unfolded(test_data):
    result = reconstruct(test_data / "siemens-2d" / "scan.h5")
    image = result.magnitude[0, 0]
    assert image.shape == (144, 192)
    assert result.attributes["fourier"] == "mirrored"
    # Folding at R = 3 would put the spheres into these rows of air.
    assert max(image[:30].mean(), image[-15:].mean()) < 0.04 * image[65:95, 30:70].mean()


@pytest.mark.skipif(not shutil.which(GENERATOR), reason="needs ismrmrd-tools")
def test_the_formats_reference_generator(tmp_path):
    subprocess.run([GENERATOR, "-C", "-o", "scan.h5"], cwd=tmp_path, check=True, capture_output=True)
    with h5py.File(tmp_path / "scan.h5") as file:
        phantom, maps = (np.squeeze(file[f"dataset/{name}"][()].view(np.complex64)) for name in ("phantom", "csm"))
    expected = np.abs(phantom) * np.linalg.norm(maps, axis=0)
    assert np.corrcoef(reconstruct(tmp_path / "scan.h5").magnitude.ravel(), expected.ravel())[0, 1] > 0.98
