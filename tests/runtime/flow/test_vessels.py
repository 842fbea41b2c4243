"""Finding, naming and measuring vessels, in anatomy whose flow is known by formula."""

from dataclasses import replace

import numpy as np
import pytest
from analytic_vessels import CYCLE_MS, VEIN, Tube, artery, axial, chest, great_vessels, scan_of, straight
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from flowinfer.runtime import FlowError, Geometry, flow_through_plane
from flowinfer.runtime.flow.flow_curve import vessels_in_mask
from flowinfer.runtime.flow.vessels import find_vessels

AORTAS = ["ascending aorta", "descending aorta"]
UP, DOWN = (0, 0, 1), (0, 0, -1)


def names(vessels):
    return [vessel.name for vessel in vessels]


def numbers(vessels, name="net_volume_ml"):
    return [vessel.flow.summary()[name] for vessel in vessels]


@pytest.fixture(scope="module")
def leaking():
    return chest(great_vessels(regurgitation=0.3))


def test_touching_vessels_are_told_apart_and_the_aortas_named(leaking):
    vessels = find_vessels(leaking)
    assert names(vessels) == [*AORTAS, "vessel 1", "vessel 2", "vessel 3"]
    assert numbers(vessels) == pytest.approx([70, 70, 75, 40, 25], rel=0.04)
    assert numbers(vessels, "regurgitant_fraction") == pytest.approx([0.3, 0.3, 0, 0, 0], abs=0.015)
    assert numbers(vessels, "area_cm2")[:2] == pytest.approx(np.pi * np.square([1.4, 1.1]), rel=0.06)
    peaks_cm_s = 1.5 * artery(0.3).max() * 70 / (CYCLE_MS / 1000) / (np.pi * np.square([1.4, 1.1]))
    assert numbers(vessels, "peak_velocity_cm_s")[:2] == pytest.approx(peaks_cm_s, rel=0.05)
    assert [(vessel.flow.conservation, vessel.flow.warnings) for vessel in vessels] == [("pass", [])] * 5
    ascending, descending = vessels[:2]
    assert ascending.flow.normal[2] > 0.9 > -0.9 > descending.flow.normal[2]
    np.testing.assert_allclose(ascending.centre_line_mm[-1], descending.centre_line_mm[0])
    assert np.linalg.norm(descending.centre_line_mm - (20, 38, -15), axis=1).min() < 2


@pytest.mark.parametrize(
    ("anatomy", "scan"),
    [
        ({}, {"rotation": Rotation.from_euler("xyz", [50, -35, 70], degrees=True).as_matrix()}),
        ({}, {"size": 0.45, "voxel_mm": 1.8}),
        ({}, {"snr": 8}),
        ({"ascending_radius_mm": 24}, {}),
        ({"ascending_radius_mm": 20, "skew": 2.5}, {}),
    ],
    ids=["oblique", "child", "noisy", "aneurysm", "eddy"],
)
def test_the_aortas_of_other_patients(anatomy, scan):
    vessels = find_vessels(chest(great_vessels(**anatomy), **scan))
    assert names(vessels)[:2] == AORTAS
    assert numbers(vessels)[:2] == pytest.approx([70 * scan.get("size", 1) ** 2] * 2, rel=0.03)
    assert len(vessels) <= 6


@pytest.mark.parametrize("slices", [1, 5])
def test_slices_and_stacks(slices):
    vessels = find_vessels(axial(great_vessels(0.3), slices, 8.0, lung_from_mm=24))
    assert names(vessels)[:2] == AORTAS
    assert numbers(vessels) == pytest.approx([70, 70, 75, 35, 25], rel=0.04)
    assert vessels[0].flow.conservation == ("not checked" if slices == 1 else "pass")
    # The pulmonary trunk rises beside it, and a slice does not show which of them turns into the arch.
    assert "named by its place" in vessels[0].flow.warnings[0]


def test_an_eddy_belongs_to_its_lumen_but_an_artery_alongside_does_not():
    eddy = replace(straight((0, 0, 0), UP, 20, 70, skew=2.5), skewed_mm=np.inf)
    assert numbers(find_vessels(axial([eddy], snr=200))) == pytest.approx([70], rel=0.02)
    pair = [straight((-12, 0, 0), UP, 12, 70), straight((12, 0, 0), DOWN, 12, 50)]
    assert numbers(find_vessels(axial(pair))) == pytest.approx([70, 50], rel=0.03)


def test_no_flow_leaks_into_the_lung():
    blunt = axial([straight((0, 0, 0), UP, 8, 30, bluntness=20)], lung_from_mm=-np.inf, snr=1000)
    blunt = replace(blunt, mask=np.ones_like(blunt.mask))
    assert flow_through_plane(blunt, (0, 0, 0), 12, snap=False).summary()["net_volume_ml"] > 1.05 * 30
    assert flow_through_plane(blunt, (0, 0, 0), 12).summary()["net_volume_ml"] == pytest.approx(30, rel=0.02)


def test_a_wide_tube_with_steady_flow_is_a_vessel():
    tube = straight((0, 0, 0), UP, 40, 900, wave=np.ones(12), bluntness=2)
    (vessel,) = find_vessels(axial([tube], lung_from_mm=-np.inf))
    assert vessel.name == "vessel 1"
    assert vessel.flow.summary()["mean_flow_ml_s"] == pytest.approx(1000, rel=0.01)
    assert vessel.flow.area_cm2 == pytest.approx(np.pi * 4**2, rel=0.02)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.floats(6, 14), st.floats(2, 10))
def test_a_tube_at_any_angle(seed, radius_mm, bluntness):
    direction = Rotation.random(random_state=seed).apply(UP)
    tube = straight((0, 0, 0), direction, radius_mm, 0.3 * radius_mm**2, bluntness=bluntness)
    (vessel,) = find_vessels(scan_of([tube], (20, 24, 28), Geometry((2.0, 2.4, 2.8)), lung_from_mm=0, seed=seed))
    assert vessel.flow.summary()["net_volume_ml"] == pytest.approx(tube.volume_ml, rel=0.04)
    assert vessel.flow.normal @ direction > 0.995


@pytest.mark.parametrize("snr", [6, 50])
def test_a_scan_without_flow_has_no_vessel(snr):
    for still in (chest([], snr=snr), axial([], snr=snr, lung_from_mm=0)):
        assert find_vessels(still) == []
        for point_mm in ((-20, 0, 0), (40, 0, 0)):
            with pytest.raises(FlowError, match="no vessel"):
                flow_through_plane(still, point_mm)


def test_what_may_not_be_the_aorta_is_only_numbered(leaking):
    neck = [straight((0, -15, 0), UP, 8, 30), straight((0, 15, 0), DOWN, 8, 30, wave=VEIN)]
    assert names(find_vessels(axial(neck))) == ["vessel 1", "vessel 2"]
    reversed_vessels = find_vessels(replace(leaking, velocity=-leaking.velocity))
    assert not set(names(reversed_vessels)) & set(AORTAS)
    assert "directions reversed" in reversed_vessels[0].flow.warnings[0]


def test_a_vessel_that_the_slab_cuts_has_no_flow_numbers():
    (vessel,) = find_vessels(axial([straight((58, 0, 0), UP, 12, 70)]))
    assert np.isnan(numbers([vessel])).all()
    assert "beyond the images" in vessel.flow.warnings[0]


def test_a_volume_that_lacks_a_direction_is_cut_across_its_main_flow(leaking):
    arrays = {name: getattr(leaking, name)[1:] for name in ("velocity", "directions", "velocity_noise_cm_s")}
    vessels = find_vessels(replace(leaking, **arrays))
    assert names(vessels)[:2] == AORTAS
    assert numbers(vessels)[:2] == pytest.approx([70, 70], rel=0.03)


def test_a_mask_that_takes_in_lung_is_reported():
    result = axial([straight((0, 0, 0), UP, 10, 50)], lung_from_mm=0)
    mask = np.zeros(result.mask.shape)
    mask[0, 28:44, 24:40] = 1
    assert "no signal" in vessels_in_mask(result, mask)[0].flow.warnings[0]


def test_more_flow_downstream_than_upstream_is_reported():
    vessels = find_vessels(axial([straight((0, -30, 0), UP, 13, 55), straight((15, 30, 0), DOWN, 11, 70)], snr=200))
    assert names(vessels) == AORTAS
    assert all("15 mL more than the ascending" in vessel.flow.warnings[0] for vessel in vessels)


def test_each_label_of_a_segmentation_is_measured():
    tubes = [straight((-11, 0, 0), UP, 11, 60), Tube([(9, -8, 60), (9, 0, 0), (9, 8, -60)], [9] * 3, 30, wave=VEIN)]
    geometry, shape = Geometry((2.0, 2.0, 2.0)), (20, 24, 30)
    positions_mm = (np.indices(shape).reshape(3, -1).T - np.array(shape) // 2)[:, ::-1] * 2.0
    labels = sum(value * tube.velocity_cm_s(positions_mm)[1] for value, tube in zip((3, 7), tubes, strict=True))
    result, labels = scan_of(tubes, shape, geometry), labels.reshape(shape)
    for mask in (labels, labels * (np.arange(20) == 10)[:, None, None]):
        vessels = vessels_in_mask(result, mask)
        assert names(vessels) == ["label 3", "label 7"]
        assert numbers(vessels) == pytest.approx([60, 30], rel=0.04)
        assert numbers(vessels, "area_cm2") == pytest.approx(np.pi * np.square([1.1, 0.9]), rel=0.08)
    in_disc = flow_through_plane(result, (7, 0, 0), 30, DOWN, labels)
    assert in_disc.summary()["net_volume_ml"] == pytest.approx(30, rel=0.05)
