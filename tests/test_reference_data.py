"""Data that other people and programs made."""

import shutil
import subprocess
from itertools import product

import chest
import h5py
import numpy as np
import pytest
from reference_cases import IN_VIVO_VENC_CM_S, aorta_masks, flow_errors, in_vivo_images, in_vivo_scan, score_thorax
from support import run

from flowinfer.export.cli import main as export_main
from flowinfer.runtime import KSpace, reconstruct
from flowinfer.train.evaluation.challenge_scores import challenge_scores, msac_phase, without_background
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
        (Pattern.KT_GAUSSIAN, 0),
        (Pattern.KT_GAUSSIAN, 1),
        (Pattern.KT_GAUSSIAN, 2),
        pytest.param(Pattern.INTERLEAVED, 0, marks=pytest.mark.xfail(reason="the descending aorta is 5.7% too high")),
    ],
)
def test_in_vivo_peak_flow(pattern, seed, test_data):
    images = in_vivo_images(test_data)
    errors = flow_errors(reconstruct(in_vivo_scan(images, pattern, 8, seed)[0], directions="none"), images)
    assert [peak for peak, _ in errors.values()] == pytest.approx([0, 0], abs=0.05)


def test_the_folded_in_vivo_slice_keeps_its_net_volumes_at_regular_threefold_sampling(test_data):
    images = in_vivo_images(test_data)
    errors = flow_errors(reconstruct(in_vivo_scan(images, Pattern.REGULAR, 3, 0, 96)[0], directions="none"), images)
    assert [net for _, net in errors.values()] == pytest.approx([0, 0], abs=0.03)


@pytest.mark.parametrize("rate", [1, 8])
def test_the_in_vivo_offset_is_removed(rate, test_data):
    images = in_vivo_images(test_data)
    result = reconstruct(
        in_vivo_scan(images, Pattern.INTERLEAVED, rate, 0)[0], venc=IN_VIVO_VENC_CM_S, directions="slice"
    )
    # Static tissue as the stored images show it, in each quarter of the slice.
    stored = np.angle(images[1, :, 0]) * IN_VIVO_VENC_CM_S / np.pi
    bright = np.abs(images[0, :, 0]).mean(0) > 0.12 * np.abs(images).mean((0, 1)).max()
    static = bright & (stored.std(0) < np.percentile(stored.std(0)[bright], 30))
    assert np.median(stored.mean(0)[static]) < -1.5
    for quarter in product((slice(63), slice(63, None)), (slice(104), slice(104, None))):
        assert abs(np.median(result.velocity[0, :, 0].mean(0)[quarter][static[quarter]])) < 0.6
    assert result.wraps is None or not any(
        result.wraps[0][:, disc].any() for disc in aorta_masks(images.shape).values()
    )


@pytest.mark.parametrize("case", ["gated", *(pytest.param(case, marks=pytest.mark.slow) for case in chest.CASES[1:])])
def test_the_chest_is_better_than_in_release_0_1_0_and_its_stated_error_holds(case, test_data):
    scores = chest.score_chest(reconstruct(chest.chest_scan(test_data, case)), test_data)
    released = {"gated": 0.165, "snr-8": 0.315, "spikes": 0.195, "folded": 0.198, "breathing": 0.196}
    assert scores.velocity.relative_error < 0.9 * released[case]
    assert scores.velocity.slope == pytest.approx(1, abs=0.04)
    assert 0.8 <= scores.within_interval <= 0.95


def test_the_official_flowvn_and_scorer_are_reproduced(test_data, tmp_path):
    assert run(export_main, test_data / "flowvn" / "official.ckpt", "-o", tmp_path / "flowvn.onnx").exit_code == 0
    known = np.load(test_data / "flowvn" / "reference.npz")
    scan = KSpace(known["kspace"], known["mask"])
    images = reconstruct(scan, model=tmp_path / "flowvn.onnx", coil_maps=known["maps"], directions="none").images
    assert np.linalg.norm(images - known["output"]) < 0.01 * np.linalg.norm(known["output"])

    phase = msac_phase(known["fully_sampled"])
    np.testing.assert_allclose(phase, known["msac_phase"], atol=1e-5)
    scores = challenge_scores(
        *(without_background(known[name], phase) for name in ("output", "fully_sampled")), known["roi"]
    )
    assert len(scores) == 5
    assert scores == pytest.approx({name: float(known[name]) for name in scores}, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["clear", "flowmodl", "jssl", "llr"])
def test_the_papers_methods_on_thorax(model, test_data):
    ours, plain = (
        score_thorax(reconstruct(test_data / "thorax" / "scan.h5", model=name).images, test_data)[0].relative_error
        for name in (model, "zero-filled")
    )
    assert ours < 0.6 * plain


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
