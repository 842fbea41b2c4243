"""Flow numbers, against Poiseuille's formula and against the phantom's truth."""

import csv
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import assert_refused, from_images, run, simulate

from flowinfer.runtime import FlowError, Geometry, flow_through_mask, flow_through_plane, reconstruct, write_outputs
from flowinfer.runtime.cli.measure import main

SHAPE, RADIUS_MM, PEAK_CM_S = (20, 30, 36), 12, 90
PULSE = np.array([0.1, 1, 0.5, -0.2, 0])
AXIS, CENTRE_MM = np.array([0.2, -0.3, 0.9]) / np.linalg.norm([0.2, -0.3, 0.9]), np.array([15.0, -30, 40])
FLOW_ML_S = PULSE * PEAK_CM_S / 2 * np.pi * (RADIUS_MM / 10) ** 2


@pytest.fixture(scope="module")
def tube():
    geometry = Geometry((1.5, 1.8, 2.5), Rotation.from_euler("xz", [10, 30], degrees=True).as_matrix(), CENTRE_MM)
    offsets = ((np.indices(SHAPE).T - np.array(SHAPE) // 2).T[::-1].T * geometry.voxel_mm) @ geometry.axes
    profile = np.clip(1 - (np.linalg.norm(np.cross(offsets, AXIS), axis=-1).T / RADIUS_MM) ** 2, 0, 1)
    phases = np.pi / 100 * np.multiply.outer(np.outer([0, *AXIS], PEAK_CM_S * PULSE), profile)
    return reconstruct(from_images(np.exp(1j * phases), geometry, 200), venc=100, directions="RL,AP,FH")


@pytest.mark.parametrize(("normal", "sign"), [(None, 1), (AXIS, 1), ((0, 0, 5), 1), (-AXIS, -1)])
def test_any_plane_through_a_tube_has_poiseuilles_flow(normal, sign, tube):
    flow = flow_through_plane(tube, CENTRE_MM + 2 * AXIS, 17, normal)
    np.testing.assert_allclose(flow.flow_ml_s, sign * FLOW_ML_S, atol=0.005 * FLOW_ML_S.max())
    assert flow.summary()["regurgitant_fraction"] == pytest.approx((0.2 / 1.6) ** sign, rel=0.01)
    assert flow.summary()["peak_velocity_cm_s"] == pytest.approx(PEAK_CM_S, rel=0.01)


def test_the_command_reads_a_mask_with_its_axes_in_another_order(tube, tmp_path):
    write_outputs(tube, tmp_path, "h5,nifti")
    angiogram = nibabel.load(tmp_path / "pcmra.nii.gz")
    mask = (angiogram.get_fdata() > 0.5) & (np.arange(SHAPE[0]) == 8)
    drawn = nibabel.Nifti1Image(mask.astype(np.uint8), angiogram.affine).as_reoriented([[1, -1], [0, 1], [2, -1]])
    nibabel.save(drawn, tmp_path / "aorta.nii")
    arguments = (tmp_path / "flow.h5", "--mask", tmp_path / "aorta.nii", "-o", tmp_path / "aorta")
    assert run(main, *arguments).exit_code == 0
    curve = np.loadtxt(tmp_path / "aorta.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(curve[:, :2], np.c_[200 * np.arange(5), FLOW_ML_S], atol=0.005 * FLOW_ML_S.max())
    (summary,) = csv.DictReader((tmp_path / "aorta-summary.csv").read_text().splitlines())
    assert float(summary["net_volume_ml"]) == pytest.approx(0.2 * FLOW_ML_S.sum(), rel=0.005)
    assert float(summary["backward_volume_ml"]) == pytest.approx(-0.2 * FLOW_ML_S[3], rel=0.005)
    assert (tmp_path / "aorta.png").exists()
    assert_refused(run(main, *arguments), "--overwrite")


def test_what_cannot_be_measured_is_refused(tube):
    one_direction = replace(tube, velocity=tube.velocity[:1], directions=tube.directions[:1])
    for message, measure in {
        "outside the images": lambda: flow_through_plane(tube, -CENTRE_MM, 10),
        "beyond the images": lambda: flow_through_plane(tube, CENTRE_MM, 60),
        "did not measure": lambda: flow_through_plane(one_direction, CENTRE_MM, 10, AXIS),
        "one slice": lambda: flow_through_mask(tube, tube.pcmra > 1),
        "several labels": lambda: flow_through_mask(tube, tube.pcmra),
        "with X last": lambda: flow_through_mask(tube, tube.mask.T),
    }.items():
        with pytest.raises(FlowError, match=message):
            measure()


def test_from_scan_to_number_at_thirtyfold_undersampling():
    scan, truth = simulate(matrix=(22, 84, 24), frames=20, coils=10, rate=30, offset_cm_s=2)
    result = reconstruct(scan)
    for point_mm in ((-4, -34, 10), (4, 34, 0)):
        found, true = (
            flow_through_plane(each, point_mm, 17, (0, 0, -np.sign(point_mm[1]))).summary()
            for each in (result, replace(result, velocity=truth.velocity))
        )
        assert found["net_volume_ml"] == pytest.approx(true["net_volume_ml"], rel=0.03)
        assert found["peak_velocity_cm_s"] == pytest.approx(true["peak_velocity_cm_s"], rel=0.05)
