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
from flowinfer.runtime.flow.grid import plane_axes
from flowinfer.runtime.flow.quantities import flow_through_region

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
    assert flow.summary()["regurgitant_fraction"] == pytest.approx(0.2 / 1.6, rel=0.01)
    assert flow.summary()["peak_flow_ml_s"] == pytest.approx(sign * FLOW_ML_S.max(), rel=0.005)
    assert any("against the flow" in warning for warning in flow.warnings) == (sign < 0)
    assert flow.summary()["peak_velocity_cm_s"] == pytest.approx(PEAK_CM_S, rel=0.01)


@pytest.mark.parametrize("off_mm", [0, 8, 20])
def test_a_point_snaps_to_the_centre_of_its_vessel(off_mm, tube):
    flow = flow_through_plane(tube, CENTRE_MM + off_mm * plane_axes(AXIS)[0], 14)
    np.testing.assert_allclose(flow.flow_ml_s, FLOW_ML_S, atol=0.005 * FLOW_ML_S.max())
    np.testing.assert_allclose(flow.centre_mm, CENTRE_MM, atol=0.5)
    np.testing.assert_allclose(flow.normal, AXIS, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(flow.contours_mm[0] - CENTRE_MM, axis=1), RADIUS_MM, atol=0.7)
    assert flow.area_cm2 == pytest.approx(np.pi * (RADIUS_MM / 10) ** 2, rel=0.08)
    assert (flow.conservation, flow.warnings) == ("pass", [])


def test_without_snapping_the_disc_is_summed_as_it_is(tube):
    flow = flow_through_plane(tube, CENTRE_MM, RADIUS_MM / 2, snap=False)
    # A parabola carries 7/16 of its flow within half its radius.
    np.testing.assert_allclose(flow.flow_ml_s, 7 / 16 * FLOW_ML_S, atol=0.01 * FLOW_ML_S.max())
    assert flow.area_cm2 == pytest.approx(np.pi * (RADIUS_MM / 20) ** 2, rel=0.02)


def test_a_net_flow_that_is_truly_backward_has_a_fraction_above_one(tube):
    pulse = np.array([1, -0.4, -0.4, -0.4, -0.3], np.float32)
    leaking = replace(tube, velocity=tube.velocity[:, 1:2] * pulse[:, None, None, None])
    flow = flow_through_plane(leaking, CENTRE_MM, 17, AXIS)
    assert flow.summary()["regurgitant_fraction"] == pytest.approx(1.5, rel=0.01)
    assert not flow.warnings


def test_unevenly_spaced_frames_count_for_their_own_durations(tube):
    flow = flow_through_plane(replace(tube, times_ms=np.array([25.0, 75, 125, 325, 625])), CENTRE_MM)
    assert flow.summary()["net_volume_ml"] == pytest.approx(FLOW_ML_S @ [0.05, 0.05, 0.125, 0.25, 0.3], rel=0.005)


@pytest.mark.parametrize(
    ("times_ms", "problem"),
    [
        ([0, 500, 1000, 1500, 2000], "span 2500 ms"),
        ([0, 10, 20, 30, 40], "span 50 ms"),
        ([100, 300, 500, 700, 450], "do not rise"),
        ([0, 0, 0, 0, 0], "no frame times"),
        ([0, 200, np.nan, 600, 800], "no frame times"),
    ],
)
def test_times_that_no_heart_has_give_no_volumes(times_ms, problem, tube):
    flow = flow_through_plane(replace(tube, times_ms=np.array(times_ms, float)), CENTRE_MM)
    (caution,) = flow.cautions
    assert problem in caution.text
    assert {name for name, value in flow.summary().items() if np.isnan(value)} == set(caution.numbers)
    assert "net_volume_ml" in caution.numbers


@pytest.mark.parametrize("reading", [{"real_time": True}, {"cycle_ms": 700}])
def test_frames_that_are_not_those_of_one_beat_give_no_volumes(reading, tube):
    summary = flow_through_plane(replace(tube, reading=tube.reading.changed(**reading)), CENTRE_MM).summary()
    assert np.isnan(summary["net_volume_ml"])
    assert summary["peak_flow_ml_s"] == pytest.approx(FLOW_ML_S.max(), rel=0.005)


@pytest.mark.parametrize(("directions", "has_flow"), [(["RL", "AP", "FH"], False), (["read", "phase", "slice"], True)])
def test_without_an_orientation_only_the_images_own_axes_give_a_flow(directions, has_flow, tube):
    provenance = tube.provenance.changed(settings={"directions": directions})
    unplaced = replace(tube, provenance=provenance, reading=tube.reading.changed(has_orientation=False))
    assert np.isfinite(flow_through_plane(unplaced, CENTRE_MM).summary()["net_volume_ml"]) == has_flow


def test_a_region_serves_another_result_on_its_grid(tube):
    region = flow_through_plane(tube, CENTRE_MM).region
    halved = flow_through_region(replace(tube, velocity=tube.velocity / 2), region)
    np.testing.assert_allclose(halved.flow_ml_s, FLOW_ML_S / 2, atol=0.005 * FLOW_ML_S.max())
    with pytest.raises(FlowError, match="another grid"):
        flow_through_region(replace(tube, affine=np.eye(4)), region)


def test_planes_that_disagree_fail_the_conservation_check(tube):
    gain = np.where(np.arange(SHAPE[0]) > SHAPE[0] // 2, 1.4, 1).astype(np.float32)
    flow = flow_through_plane(replace(tube, velocity=tube.velocity * gain[:, None, None]), CENTRE_MM)
    assert flow.conservation == "fail"
    assert "neighbouring planes" in flow.warnings[0]
    assert flow.uncertainty["net_volume_ml"] > 0.1 * flow.summary()["net_volume_ml"]


def test_inferred_frames_are_reported_with_the_numbers(tube):
    thin = replace(tube, reading=tube.reading.model_copy(update={"inferred_frames": (1, 4)}))
    (caution,) = flow_through_plane(thin, CENTRE_MM).cautions
    assert caution.text.endswith("1, 4")
    assert "peak_velocity_cm_s" in caution.numbers


def test_a_single_plane_takes_its_uncertainty_from_the_voxels_errors(tube):
    mask = (tube.pcmra > 0.5) & (np.arange(SHAPE[0]) == 8)[:, None, None]
    flow = flow_through_mask(replace(tube, velocity_error_cm_s=np.full_like(tube.velocity, 5)), mask)
    noise_ml = 5 * 0.15 * 0.18 * 0.2 * np.sqrt(mask.sum() * len(PULSE))
    offset_ml = 0.002 * tube.velocity_range_cm_s.min() * flow.area_cm2
    assert flow.uncertainty["net_volume_ml"] == pytest.approx(np.hypot(noise_ml, offset_ml), rel=0.01)
    assert flow.uncertainty["peak_velocity_cm_s"] == pytest.approx(5)


def test_unwrapped_voxels_are_reported_only_in_their_own_lumen(tube):
    for voxel, count in (((10, 15, 18), 1), ((10, 1, 1), 0)):
        wraps = np.zeros(tube.velocity.shape, np.int8)
        wraps[(0, 1, *voxel)] = 1
        assert len(flow_through_plane(replace(tube, wraps=wraps), CENTRE_MM).warnings) == count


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
    halved = replace(tube, **{name: getattr(tube, name)[..., :22] for name in ("velocity", "magnitude", "mask")})
    for message, measure in {
        "outside the images": lambda: flow_through_plane(tube, -CENTRE_MM, 10),
        "disc reaches beyond the images": lambda: flow_through_plane(tube, CENTRE_MM, 60, snap=False),
        "lumen reaches beyond the images": lambda: flow_through_plane(halved, CENTRE_MM, 10),
        "no vessel lies within 5 mm": lambda: flow_through_plane(tube, CENTRE_MM + 22 * plane_axes(AXIS)[0], 5),
        "did not measure": lambda: flow_through_plane(one_direction, CENTRE_MM, 10, AXIS),
        "one slice": lambda: flow_through_mask(tube, tube.pcmra > 1),
        "several labels": lambda: flow_through_mask(tube, tube.pcmra),
        "with X last": lambda: flow_through_mask(tube, tube.mask.T),
    }.items():
        with pytest.raises(FlowError, match=message):
            measure()


@pytest.fixture(scope="module")
def at_thirtyfold_undersampling():
    """The numbers of both aortas from a scan, each with its truth."""
    scan, truth = simulate(matrix=(22, 84, 24), frames=20, coils=10, rate=30, offset_cm_s=2)
    result, numbers = reconstruct(scan), {}
    exact = replace(result, velocity=truth.velocity, velocity_error_cm_s=np.zeros_like(truth.velocity))
    for name, point_mm in (("ascending", (-4, -34, 10)), ("descending", (4, 34, 0))):
        normal = (0, 0, -np.sign(point_mm[1]))
        found = flow_through_plane(result, point_mm, 17, normal).summary()
        true = flow_through_plane(exact, point_mm, 17, normal, snap=False).summary()
        numbers[name] = found, true
    return numbers


def test_from_scan_to_net_volume_at_thirtyfold_undersampling(at_thirtyfold_undersampling):
    for found, true in at_thirtyfold_undersampling.values():
        assert found["net_volume_ml"] == pytest.approx(true["net_volume_ml"], rel=0.03)


@pytest.mark.parametrize("aorta", ["ascending", "descending"])
def test_from_scan_to_peak_velocity_at_thirtyfold_undersampling(aorta, at_thirtyfold_undersampling):
    found, true = at_thirtyfold_undersampling[aorta]
    assert found["peak_velocity_cm_s"] == pytest.approx(true["peak_velocity_cm_s"], rel=0.05)
