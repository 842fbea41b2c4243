"""The default model on noise, thin frames and repeats, and the errors that it states."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import edited, simulate

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import METADATA_KEY
from flowinfer.runtime.engines.model import load_model
from flowinfer.runtime.solve.coil_maps import with_maps
from flowinfer.runtime.solve.learned import Learned
from flowinfer.runtime.solve.static import noise_variance
from flowinfer.train.evaluation.scores import score_velocity
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_scan import TISSUE_MAGNITUDE, simulate_tile

SLAB = {"matrix": (6, 48, 16), "frames": 12, "coils": 10, "thin": True}
SLICE = {"matrix": (48, 44, 1), "frames": 12, "coils": 10, "encodings": 2}


def speed_error(images, truth):
    return score_velocity(*(flow_phase(each[:, :, truth.roi]) for each in (images, truth.images))).relative_error


def solved(samples, sampling, maps):
    solver = Learned(sampling, samples.shape[2], samples.shape[1], load_model("default"))
    return solver.solve([(samples, maps)])[0][0].images


def prepared(**choices):
    raw, truth = simulate(**choices)
    (scan,) = read_scans(raw)
    return with_maps(scan, load_model("default").info.preparation), truth


def test_neighbouring_planes_lower_the_error_of_a_noisy_scan():
    scan, truth = prepared(**SLAB, rate=20, snr=6)
    together = solved(scan.samples, scan.sampling, scan.maps)
    alone = [solved(scan.samples[..., [x]], scan.sampling, scan.maps[..., [x]]) for x in range(6)]
    assert speed_error(together, truth) < 0.9 * speed_error(np.concatenate(alone, 4), truth)


def test_the_seams_between_tiles_cost_little(monkeypatch):
    scan, truth = simulate(**SLAB | {"matrix": (14, 40, 14)}, rate=15, snr=10)
    model, errors = load_model("default"), {}
    for planes in (14, 6):
        monkeypatch.setattr(model, "info", model.info.model_copy(update={"tile_planes": planes}))
        totals = []
        images = reconstruct(scan, progress=lambda done, total, totals=totals: totals.append(total)).images
        errors[totals[0]] = speed_error(images, truth)
    assert errors[4] < 1.08 * errors[1]


def test_a_sample_counts_by_its_repeats():
    scan, truth = prepared(**SLAB, rate=8, snr=20)
    rng, deviation = np.random.default_rng(0), noise_variance(scan.samples, scan.sampling) ** 0.5
    repeats = rng.choice(np.float32([1, 0.04]), len(scan.samples))
    samples = scan.samples + deviation * np.sqrt(1 / repeats - 1)[:, None, None] * complex_noise(
        scan.samples.shape, rng
    )
    told = solved(samples, replace(scan.sampling, repeats=repeats), scan.maps)
    assert speed_error(told, truth) < 0.9 * speed_error(solved(samples, scan.sampling, scan.maps), truth)


@pytest.mark.parametrize("snr", [4, 30])
@pytest.mark.parametrize(("partitions", "readout"), [(16, 4), (1, 40)])
def test_the_noise_is_found_without_a_noise_scan(snr, partitions, readout):
    rng, ratios = np.random.default_rng(snr), []
    for _ in range(15):
        tile = simulate_tile(Sampling.from_mask(rng.random((2, 8, partitions, 40)) < 0.2), readout, 10, snr, rng)
        ratios.append(noise_variance(tile.samples, tile.sampling) ** 0.5 * snr / TISSUE_MAGNITUDE)
    assert np.median(ratios) == pytest.approx(1, abs=0.08)
    # A bright body in a small plane leaves signal at the edge of k-space, so single tiles read high, but never low.
    assert min(ratios) > 0.95


@pytest.mark.parametrize(
    "choices",
    [
        SLAB | {"rate": 25, "snr": 8},
        SLAB | {"rate": 15, "snr": 30},
        SLICE | {"rate": 6, "snr": 15},
        SLAB | {"rate": 1, "snr": 15, "pattern": Pattern.FULL, "frames": 4},
    ],
    ids=["noisy", "clean", "2D", "full"],
)
def test_the_stated_interval_holds_about_nine_in_ten_velocities(choices):
    scan, truth = simulate(**choices)
    result = reconstruct(scan, background="off")
    true_cm_s = np.tensordot(result.acquired.encoding.cm_s_per_rad, flow_phase(truth.images), 1)
    is_within = np.abs(result.velocity - true_cm_s) <= 1.645 * result.velocity_error_cm_s
    assert 0.8 <= is_within[:, :, truth.roi].mean() <= 0.98


@pytest.mark.parametrize("kept_share", [0, 0.3])
def test_a_full_scan_with_one_thin_frame_goes_to_the_model_and_states_a_larger_error_there(kept_share):
    def thin_out(head, data):
        keep = (head["idx"]["phase"] != 8) | (np.random.default_rng(0).random(len(head)) < kept_share)
        return head[keep], data[keep]

    scan, truth = simulate(**SLICE, pattern=Pattern.FULL, rate=1)
    result = reconstruct(edited(scan, thin_out))
    assert result.solution.model == "default"
    assert np.abs(result.velocity - truth.velocity)[0, 8, truth.roi].mean() < 5
    assert speed_error(result.images, truth) < 0.08
    stated = result.velocity_error_cm_s[0][:, truth.roi].mean(1)
    assert stated[8] > stated[[7, 9]].max()


def test_a_model_is_refused_if_its_inputs_would_be_prepared_otherwise_than_at_its_export(scan, tmp_path):
    model = load_model("default")
    proto = onnx.load_from_string(model.graph)
    other = model.info.preparation.model_copy(update={"phase_blur_voxels": 0.5, "own_damping": 1.0})
    (entry,) = (each for each in proto.metadata_props if each.key == METADATA_KEY)
    entry.value = model.info.model_copy(update={"preparation": other}).model_dump_json()
    onnx.save(proto, tmp_path / "other.onnx")
    with pytest.raises(FlowError, match="as it was exported"):
        reconstruct(scan, model=tmp_path / "other.onnx")
