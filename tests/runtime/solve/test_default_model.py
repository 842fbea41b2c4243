"""The shipped model against the aorta phantom, which training never sees."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_flow, edited, simulate

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.data.fourier import resize_centred
from flowinfer.runtime.data.readouts import Readouts
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import CONSTANTS
from flowinfer.runtime.engines.model import load_model
from flowinfer.runtime.solve import tiles
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.learned import Learned
from flowinfer.train.evaluation.scores import score_velocity
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import extreme_tile, simulate_tile

SLAB = {"matrix": (4, 56, 18), "frames": 14, "coils": 10}
SLICE = {"matrix": (64, 56, 1), "frames": 14, "coils": 10, "encodings": 2}


def solve(samples, sampling):
    solver = Learned(sampling, samples.shape[2], samples.shape[1], load_model("default"))
    ((estimate, fit),) = solver.solve([(samples, estimate_maps(samples, sampling, solver.constants)(slice(None)))])
    return estimate.images, fit


def assert_accurate(result, truth, limit):
    velocity, true_velocity = result.velocity[:, :, truth.roi], truth.velocity[:, :, truth.roi]
    scores = score_velocity(velocity, true_velocity)
    assert scores.relative_error < limit
    assert scores.slope == pytest.approx(1, abs=limit / 2)
    assert np.linalg.norm(velocity - true_velocity) < 1.5 * limit * np.linalg.norm(true_velocity)


@pytest.mark.parametrize(
    ("choices", "limit"),
    [
        (SLAB | {"rate": 10}, 0.1),
        (SLAB | {"rate": 45}, 0.2),
        (SLAB | {"rate": 20, "pattern": Pattern.KT_GAUSSIAN_PER_ENCODING}, 0.15),
        (SLAB | {"rate": 8, "pattern": Pattern.INTERLEAVED}, 0.15),
        (SLAB | {"rate": 4, "pattern": Pattern.REGULAR}, 0.1),
        (SLAB | {"rate": 10, "encodings": 3}, 0.1),
        (SLAB | {"rate": 10, "encodings": 5}, 0.12),
        (SLAB | {"rate": 10, "encodings": 7}, 0.12),
        (SLAB | {"rate": 10, "coils": 1}, 0.2),
        (SLAB | {"rate": 20, "coils": 64}, 0.12),
        (SLAB | {"rate": 8, "frames": 4}, 0.15),
        (SLAB | {"rate": 20, "frames": 60, "matrix": (2, 45, 15)}, 0.12),
        (SLICE | {"rate": 6}, 0.1),
        (SLICE | {"rate": 6, "pattern": Pattern.INTERLEAVED}, 0.12),
    ],
    ids=str,
)
def test_velocities_match_the_truth(choices, limit):
    scan, truth = simulate(**choices)
    result = reconstruct(scan)
    assert result.attributes["model"] == "default"
    assert result.attributes["warnings"] == []
    assert_accurate(result, truth, limit)


def test_a_large_slice_is_solved_in_strips(monkeypatch):
    monkeypatch.setattr(tiles, "SMALL_TILE_BYTES", 1)
    scan, truth = simulate(**SLICE, rate=6)
    totals = set()
    assert_accurate(reconstruct(scan, progress=lambda done, total: totals.add(total)), truth, 0.1)
    assert totals == {4}


def test_frames_may_hold_unequal_counts():
    def thin_out(head, data):
        keep = np.random.default_rng(0).random(len(head)) > head["idx"]["phase"] % 3 / 3
        return head[keep], data[keep]

    scan, truth = simulate(**SLAB, rate=8)
    assert_accurate(reconstruct(edited(scan, thin_out)), truth, 0.12)


def test_supplied_maps_set_the_scale_of_the_images(tmp_path):
    scan, truth = simulate(**SLAB | {"coils": 20}, rate=10)
    np.save(tmp_path / "maps.npy", 4 * truth.maps)
    result = reconstruct(scan, coil_maps=tmp_path / "maps.npy")
    assert_accurate(result, truth, 0.1)
    assert result.magnitude[:, truth.roi].mean() == pytest.approx(truth.magnitude[:, truth.roi].mean() / 4, rel=0.03)
    with pytest.raises(FlowError, match=r"\(C, Z, Y, X\) = \(20, 18, 56, 4\)"):
        reconstruct(scan, coil_maps=truth.maps.T)


def test_full_sampling_is_unbiased():
    scan, truth = simulate(**SLAB, pattern=Pattern.FULL, rate=1, snr=200)
    result = reconstruct(scan)
    inner = truth.magnitude.min(0) > 0.99
    assert score_velocity(result.velocity[:, :, inner], truth.velocity[:, :, inner]).slope == pytest.approx(
        1, abs=0.005
    )
    assert "fully sampled" in result.attributes["notes"][0]


def test_one_frame_goes_to_cg_sense_and_says_so():
    scan, truth = simulate(**SLICE | {"frames": 1, "encodings": 1}, pattern=Pattern.REGULAR, rate=2, snr=100)
    result = reconstruct(scan)
    assert result.attributes["model"] == "cg-sense"
    assert "CG-SENSE was used" in result.attributes["notes"][0]
    assert np.corrcoef(result.magnitude.ravel(), truth.magnitude.ravel())[0, 1] > 0.98


def test_no_flow_is_invented():
    scan, truth = simulate(**SLAB, rate=30, peak_cm_s=0)
    assert np.abs(reconstruct(scan).velocity[:, :, truth.roi]).mean() < 2


@pytest.mark.parametrize("factor", [1e-25, 1e-9, 1e7, 1e25])
def test_any_signal_scale(factor, scan, result):
    scaled = reconstruct(
        replace(scan, blocks=[Readouts(block.head, block.data * np.float32(factor)) for block in scan.blocks])
    )
    assert_same_flow(scaled, result)
    np.testing.assert_allclose(scaled.magnitude / np.float32(factor), result.magnitude, atol=2e-3)


def test_maps_are_found_through_a_centre_with_holes():
    rng = np.random.default_rng(0)
    mask = sampling_mask(Pattern.KT_GAUSSIAN, (4, 16, 36, 96), 50, rng)
    assert not mask.any((0, 1))[14:23, 44:53].all()
    tile = simulate_tile(Sampling.from_mask(mask), 1, 10, 25, rng)
    maps = resize_centred(estimate_maps(tile.samples, tile.sampling, CONSTANTS)(slice(None)), (36, 96), (1, 2))
    agreement = np.abs((maps.conj() * tile.maps).sum(0))
    assert np.average(agreement, weights=np.abs(tile.images[0, 0]) ** 2) > 0.995


def test_an_empty_plane_stays_empty():
    tile = simulate_tile(
        Sampling.from_mask(np.random.default_rng(0).random((4, 5, 6, 9)) < 0.3), 1, 3, 0, np.random.default_rng(0)
    )
    images, fit = solve(0 * tile.samples, tile.sampling)
    assert fit.is_sound
    assert not images.any()


@pytest.mark.parametrize("seed", range(25))
def test_extreme_inputs_stay_bounded(seed):
    tile = extreme_tile(np.random.default_rng(seed))
    images, fit = solve(tile.samples, tile.sampling)
    assert fit.residual <= 1.5 * fit.data
    assert np.abs(images).max() <= 20 * np.abs(tile.samples).max()


@pytest.mark.parametrize("factor", [-1.0, 3.0, 1e30, float("nan")])
def test_the_residual_check_stops_a_faulty_model(factor, scan, monkeypatch):
    engine = load_model("default").engine("cpu")
    sound = engine.run
    reconstruct(scan, engine="cpu")  # The self-check, which would catch the fault first, runs only once.
    monkeypatch.setattr(engine, "run", lambda *arguments: sound(*arguments) * np.float32(factor))
    with pytest.raises(FlowError, match="does not explain the data"):
        reconstruct(scan, engine="cpu")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"matrix": (2, 40, 16), "frames": 3, "rate": 30}, "of k-space"),
        ({"matrix": (2, 40, 16), "frames": 30, "rate": 80}, "R = 80.0 is beyond"),
        ({"matrix": (8, 60, 1), "frames": 20, "rate": 20}, "trained for in 2D"),
    ],
)
def test_sampling_sparser_than_in_training_is_reported(choices, message):
    assert message in reconstruct(simulate(**choices)[0]).attributes["warnings"][0]


def test_planes_of_air_pass_the_check_even_with_one_coil():
    rng = np.random.default_rng(0)
    for coils in (1, 2, 8):
        tile = simulate_tile(
            Sampling.from_mask(sampling_mask(Pattern.KT_GAUSSIAN, (4, 6, 12, 40), 20, rng)), 1, coils, 0, rng
        )
        assert solve(tile.samples, tile.sampling)[1].is_sound
