"""The simulator's troubles, each from the phantom's definition through the whole chain to flow numbers."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, run

from flowinfer.runtime import flow_through_plane, reconstruct, write_outputs
from flowinfer.runtime.cli.measure import main as measure_main
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.train.cli.simulate import main
from flowinfer.train.simulation.aorta import Aorta
from flowinfer.train.simulation.aorta_scan import simulate_scan, standard_geometry
from flowinfer.train.simulation.protocol import Orientation, Pattern, Protocol
from flowinfer.train.simulation.troubles import folded
from flowinfer.train.simulation.true_flow import NEAR_AORTAS_MM, true_flow
from flowinfer.train.simulation.truth import Truth

RELEASED = Path(__file__).parents[2] / "released" / "simulated"
SLICE = Protocol(matrix=(64, 48, 1), frames=12, encodings=2, coils=6, pattern=Pattern.FULL, rate=1, snr=60)
POINT = ("point_l_mm", "point_p_mm", "point_s_mm")


def joined(scan, part):
    return np.concatenate([getattr(block, part) for block in scan.blocks])


def assert_true_volumes(result, protocol, share):
    for point_mm in NEAR_AORTAS_MM.values():
        true = true_flow(protocol, point_mm)
        found = flow_through_plane(result, [true[name] for name in POINT]).summary()
        assert found["net_volume_ml"] == pytest.approx(true["net_volume_ml"], rel=share)


def test_a_released_truth_opens_and_its_seed_still_gives_its_scan(tmp_path):
    options = ("--matrix", "3,12,4", "--frames", 2, "--coils", 2, "--rate", 3, "--offset", 2, "--seed", 3)
    assert run(main, "-o", tmp_path / "scan.h5", *options).exit_code == 0
    old, new = (vars(Truth.load(folder / "scan.truth.npz")) for folder in (RELEASED, tmp_path))
    for name, values in old.items():
        np.testing.assert_allclose(new[name], values, atol=1e-4)
    with open_scan(RELEASED / "scan.h5") as old, open_scan(tmp_path / "scan.h5") as new:
        old, new = (replace(scan, blocks=list(scan.blocks)) for scan in (old, new))
    np.testing.assert_array_equal(joined(new, "head"), joined(old, "head"))
    np.testing.assert_allclose(joined(new, "data"), joined(old, "data"), atol=1e-4)


@pytest.mark.parametrize("fraction", [0, 0.3])
def test_the_true_numbers_are_those_of_a_finely_drawn_phantom(fraction):
    geometry = replace(standard_geometry((100, 220, 1)), voxel_mm=(0.5, 0.5, 1))
    aorta = Aorta((1, 220, 100), geometry, 120, np.random.default_rng(0), fraction)
    velocity = np.stack([aorta.velocity_cm_s(time_ms)[:, 0] for time_ms in range(0, 900, 75)], 1)
    for half, point_mm, sign in zip(np.split(velocity, 2, axis=2), NEAR_AORTAS_MM.values(), (1, -1), strict=True):
        true = true_flow(replace(SLICE, regurgitant_fraction=fraction), point_mm)
        volumes_ml = sign * half[2].sum((1, 2)) * 0.05**2 * 0.075
        assert true["net_volume_ml"] == pytest.approx(volumes_ml.sum(), rel=2e-3)
        assert true["backward_volume_ml"] == pytest.approx(-volumes_ml[volumes_ml < 0].sum(), rel=2e-3)
        assert true["peak_velocity_cm_s"] == pytest.approx(np.linalg.norm(half, axis=0).max(), rel=2e-3)
        assert true["normal_s"] == sign
        assert true["cycle_regurgitant_fraction"] == pytest.approx(fraction or 0.03, abs=0.004)


def test_regurgitation_is_measured_in_the_planes_of_the_true_table(tmp_path):
    options = ("--matrix", "80,56,1", "--encodings", 2, "--coils", 4, "--pattern", "full", "--snr", 100)
    assert run(main, "-o", tmp_path / "scan.h5", "--regurgitation", 0.3, *options).exit_code == 0
    write_outputs([reconstruct(tmp_path / "scan.h5")], tmp_path / "result", ["h5"])
    tables = tmp_path / "scan.truth.csv", tmp_path / "flows.csv"
    assert run(measure_main, tmp_path / "result", "--points", tables[0], "--table", tables[1]).exit_code == 0
    rows = list(zip(*(csv.DictReader(path.read_text().splitlines()) for path in tables), strict=True))
    assert [found["vessel"] for _, found in rows] == ["ascending aorta", "descending aorta"]
    for true, found in rows:
        assert float(found["regurgitant_fraction"]) == pytest.approx(0.3, abs=0.03)
        assert float(found["net_volume_ml"]) == pytest.approx(float(true["net_volume_ml"]), rel=0.04)


@pytest.mark.parametrize(("wide", "plane"), [((6, 10), (3, 5)), ((9, 12), (3, 4)), ((4, 15), (4, 5))])
def test_folding_is_what_skipping_lines_does(wide, plane):
    images = np.random.default_rng(0).standard_normal((2, *wide, 3))
    kz, ky = (big // 2 + big // size * (np.arange(size) - size // 2) for big, size in zip(wide, plane, strict=True))
    expected = to_kspace(images, (1, 2))[:, kz[:, None], ky] * (np.prod(wide) / np.prod(plane)) ** 0.5
    np.testing.assert_allclose(to_kspace(folded(images, plane), (1, 2)), expected, atol=1e-5)


@pytest.mark.parametrize(("fold", "axis"), [({"fold_y": 0.3}, 1), ({"fold_z": 0.3}, 0)])
def test_what_is_cut_off_appears_at_the_other_edge_and_leaves_the_middle_alone(fold, axis):
    scan, truth = simulate_scan(replace(SLICE, matrix=(4, 21, 14), frames=1, encodings=1, snr=1e3, **fold))
    result = reconstruct(scan, background="off")
    change = np.abs(result.magnitude[0] - truth.magnitude[0]).swapaxes(0, axis).mean((1, 2))
    assert min(change[:2].max(), change[-2:].max()) > 3 * change[len(change) // 2]
    assert truth.is_folded
    np.testing.assert_allclose(result.affine, truth.affine, atol=1e-3)


@pytest.mark.parametrize(
    ("trouble", "recorded"),
    [
        ({"fold_y": 0.2}, {}),
        ({"spikes": 3}, {"bad_readouts": 3}),
        ({"thin_frames": (11,)}, {}),
        ({"empty_frames": (8,)}, {"inferred_frames": (8,)}),
    ],
)
def test_a_trouble_does_not_cost_the_volumes(trouble, recorded):
    protocol = replace(SLICE, **trouble)
    result = reconstruct(simulate_scan(protocol)[0])
    assert {name: getattr(result.reading, name) for name in recorded} == recorded
    assert_true_volumes(result, protocol, 0.08)


def test_faults_change_nothing_else():
    small = replace(SLICE, matrix=(8, 48, 1))
    clean, spiked, thinned = (
        simulate_scan(replace(small, **trouble))[0]
        for trouble in ({}, {"spikes": 3}, {"thin_frames": (11,), "empty_frames": (0, 8)})
    )
    assert np.count_nonzero(joined(spiked, "data") != joined(clean, "data")) == 3 * small.coils
    counts = np.bincount(joined(thinned, "head")["idx"]["phase"][64:])
    assert counts[:11].tolist() == [0, *[96] * 7, 0, 96, 96]
    assert counts[11] == pytest.approx(24, abs=12)
    np.testing.assert_array_equal(thinned.blocks[1].data, clean.blocks[3].data)


def test_the_stated_snr_is_that_of_blood():
    scan, truth = simulate_scan(replace(SLICE, snr=8))
    images = reconstruct(scan, coil_maps=truth.maps).images
    assert np.std(images - truth.images) == pytest.approx(1 / 8, rel=0.15)


def test_free_breathing_is_found_from_the_stamps_and_the_centre_of_k_space():
    protocol = Protocol(matrix=(24, 16, 6), frames=4, encodings=2, coils=4, rate=1, snr=100, breathing_mm=15)
    scan, truth = simulate_scan(protocol)
    assert not joined(scan, "head")["idx"]["phase"].any()
    result = reconstruct(scan, model="cg-sense", coil_maps=truth.maps, background="off")
    np.testing.assert_allclose(result.times_ms, 225 * (np.arange(4) + 0.5), atol=15)
    breathing = result.reading.breathing
    assert breathing.compensated
    assert np.corrcoef(breathing.depth, np.sin(np.pi * np.array(breathing.times_s) / 4.1) ** 4)[0, 1] > 0.9


def test_a_free_running_slice_gives_the_true_volumes():
    protocol = replace(SLICE, free_running=True, rate=1.5)
    result = reconstruct(simulate_scan(protocol)[0])
    assert not result.reading.breathing.compensated
    assert_true_volumes(result, protocol, 0.08)


@pytest.mark.parametrize("orientation", Orientation)
def test_every_slab_holds_both_aortas(orientation):
    protocol = Protocol(matrix=(30, 36, 18), frames=1, encodings=1, coils=1, orientation=orientation)
    truth = simulate_scan(protocol)[1]
    for point_mm in NEAR_AORTAS_MM.values():
        true = true_flow(protocol, point_mm)
        x, y, z, _ = np.rint(np.linalg.solve(truth.affine, [*(true[name] for name in POINT), 1])).astype(int)
        assert min(x, y, z) > 0
        assert truth.roi[z, y, x]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--regurgitation 30", "takes a fraction"),
        ("--breathing 10 --pattern full", "leave --pattern out"),
        ("--matrix 8,8,1 --fold-z 0.2", "axial slice"),
        ("--empty-frames 16", "the last is 15"),
        ("--frames 2 --empty-frames 0,1", "no frame"),
        ("--matrix 2,8,1 --frames 1 --spikes 999", "lower --spikes"),
        ("--fold-y nan", "finite"),
    ],
)
def test_impossible_troubles_are_refused(options, message, tmp_path):
    assert_refused(run(main, "-o", tmp_path / "scan.h5", *options.split()), message)
    assert not list(tmp_path.iterdir())
