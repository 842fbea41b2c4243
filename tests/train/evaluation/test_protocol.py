"""``flow-eval`` on one fully sampled slice, as a user who asks whether a protocol may be used."""

import csv
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import BIN, assert_refused, edited, run, write_case

from flowinfer.runtime import find_vessels, flow_through_region, reconstruct
from flowinfer.runtime.data.fourier import to_kspace
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.cli.evaluate import main
from flowinfer.train.evaluation.agreement import Answer, Pairs, ReferenceVessel
from flowinfer.train.evaluation.cases import ScoredCase
from flowinfer.train.evaluation.report import Comparison
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern, Protocol

SLICE = Protocol(matrix=(56, 40, 1), frames=8, encodings=2, coils=4, pattern=Pattern.FULL, rate=1, snr=60)
MASK = sampling_mask(Pattern.INTERLEAVED, (2, 8, 1, 40), 3, np.random.default_rng(0))


@pytest.fixture(scope="module")
def simulated():
    return simulate_scan(SLICE)


@pytest.fixture(scope="module")
def full_file(simulated, tmp_path_factory):
    path = tmp_path_factory.mktemp("protocol") / "full.h5"
    write_hdf5(simulated[0], path)
    return path


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def only_mask(head, data):
    counters = head["idx"]
    keep = MASK[counters["set"], counters["phase"], 0, counters["kspace_encode_step_1"]]
    return head[keep], data[keep]


def test_the_numbers_are_those_of_a_scan_that_was_really_undersampled(simulated, full_file, tmp_path):
    """That scan has nothing to estimate its maps from but its own samples."""
    write_hdf5(edited(simulated[0], only_mask), tmp_path / "fast.h5")
    finished = run(main, full_file, "-o", tmp_path, "--sampling", tmp_path / "fast.h5", "--only", "flow")
    assert finished.exit_code == 0
    reference, fast = reconstruct(full_file), reconstruct(tmp_path / "fast.h5")
    rows = {(row["vessel"], row["quantity"]): row for row in rows_of(tmp_path / "vessels.csv")}
    vessels = find_vessels(reference)
    assert [vessel.name for vessel in vessels] == ["ascending aorta", "descending aorta"]
    for vessel in vessels:
        expected = flow_through_region(fast, vessel.flow.region).summary()
        for name in ("net_volume_ml", "peak_velocity_cm_s"):
            row = rows[vessel.name, name]
            assert float(row["reference"]) == pytest.approx(vessel.flow.summary()[name], rel=1e-4)
            assert float(row["undersampled"]) == pytest.approx(expected[name], rel=1e-3)
            assert (row["model"], float(row["R"])) == ("default", pytest.approx(MASK.size / MASK.sum(), rel=1e-4))
    pictures = {"bland-altman", "case-1-protocol-1", "case-1-vessel-1", "case-1-vessel-2"}
    assert {path.stem for path in (tmp_path / "vessels").iterdir()} == pictures


def test_full_sampling_gets_a_yes_and_aliased_images_a_no_in_each_label(simulated, full_file, tmp_path):
    labels = simulated[1].roi * np.where(np.arange(40) < 20, 3, 7)[:, None]
    np.save(tmp_path / "labels.npy", labels)
    (tmp_path / "out").mkdir()
    for name in ("scores.csv", "case-1-R30.png", "mine.png"):
        (tmp_path / "out" / name).touch()
    options = ("--segmentation", tmp_path / "labels.npy", "--rates", "1,8", "--pattern", "interleaved", "--overwrite")
    finished = run(main, full_file, "-o", tmp_path / "out", "--model", "zero-filled", "--only", "flow", *options)
    assert finished.exit_code == 0
    assert "YES: R = 1 (interleaved) with zero-filled keeps every number within its tolerance in: label 3, label 7" in (
        finished.stdout
    )
    assert "NO: R = 8 (interleaved) with zero-filled. In label 3, " in (tmp_path / "out" / "verdict.md").read_text()
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"mine.png", "verdict.md", "vessels", "vessels.csv"}


def test_the_references_noise_is_what_other_noise_would_change(simulated):
    """The truth here is the scan with almost no noise, measured in the same contours."""
    noisy, quiet = (reconstruct(simulate_scan(replace(SLICE, snr=snr))[0], background="off") for snr in (15, 1e4))
    found = []
    for vessel in find_vessels(noisy):
        reference = ReferenceVessel.of(noisy, vessel)
        true = ReferenceVessel.of(quiet, replace(vessel, flow=flow_through_region(quiet, vessel.flow.region))).values
        found.append(
            [
                np.square(reference.values[name] - true[name]).mean() / reference.noise[name] ** 2
                for name in ("voxel_velocity_cm_s", "frame_flow_ml_s")
            ]
        )
    of_voxels, of_frames = np.sqrt(np.mean(found, 0))
    assert of_voxels == pytest.approx(1, abs=0.15)
    assert of_frames == pytest.approx(1, abs=0.4)  # Sixteen frames give no surer a figure.


@pytest.mark.parametrize(
    ("difference", "noise", "answer"),
    [
        (-4.9, 1, Answer.YES),
        (6, 1, Answer.CANNOT_TELL),
        (-7.1, 1, Answer.NO),
        (0, 3, Answer.CANNOT_TELL),
        (0, np.nan, Answer.CANNOT_TELL),
        (np.nan, 1, Answer.CANNOT_TELL),
    ],
)
def test_an_answer_allows_for_the_references_noise(difference, noise, answer):
    assert Pairs(np.array([100.0]), np.array([100 + difference]), noise, tolerance=5).answer is answer


def test_what_ran_is_named_and_a_scan_without_flow_is_still_scored(tmp_path):
    scan, truth = simulate_scan(replace(SLICE, frames=2, encodings=1))
    write_hdf5(scan, tmp_path / "scan.h5")
    truth.save(tmp_path / "scan.truth.npz")
    finished = run(main, tmp_path / "scan.h5", "-o", tmp_path / "out", "--rates", 2, "--pattern", "regular")
    assert (finished.exit_code, "NOT CHECKED" in finished.stdout) == (0, True)
    learned, plain = rows_of(tmp_path / "out" / "scores.csv")
    assert (learned["model"], plain["model"]) == ("cg-sense (for default)", "zero-filled")
    assert (learned["R"], float(learned["TrueR"])) == ("2", pytest.approx(40 / 26, abs=1e-3))
    assert_refused(run(main, tmp_path / "scan.h5", "-o", tmp_path / "other", "--only", "flow"), "velocity")


def test_reading_options_reach_the_verdict_and_the_scores(simulated, tmp_path):
    def in_contrasts(head, data):
        head["idx"]["contrast"], head["idx"]["set"] = head["idx"]["set"], 0

    scan = edited(simulated[0], in_contrasts)
    write_hdf5(replace(scan, header_xml=scan.header_xml.replace(b"VENC_0", b"Other")), tmp_path / "scan.h5")
    (tmp_path / "site.toml").write_text('venc = 300\nencoding_counter = "contrast"\n')
    common = (tmp_path / "scan.h5", "--rates", 1, "--model", "cg-sense")
    assert_refused(run(main, *common, "-o", tmp_path / "out", "--only", "flow"), "--venc")
    assert run(main, *common, "-o", tmp_path / "out", "--settings", tmp_path / "site.toml").exit_code == 0
    peaks = [row for row in rows_of(tmp_path / "out" / "vessels.csv") if row["quantity"] == "peak_velocity_cm_s"]
    assert float(peaks[0]["reference"]) == pytest.approx(
        2 * np.abs(simulated[1].velocity[0, :, 0, :20]).max(), rel=0.05
    )
    assert float(rows_of(tmp_path / "out" / "scores.csv")[0]["RelErr"]) < 1e-3
    wrong_maps = np.ones((3, 1, 40, 56), np.complex64)
    np.save(tmp_path / "maps.npy", wrong_maps)
    options = ("--only", "scores", "--coil-maps", tmp_path / "maps.npy")
    assert_refused(run(main, *common, "-o", tmp_path / "other", *options), "the coil maps must be")


def test_a_thin_frame_is_no_reference(simulated, tmp_path):
    def with_thin_frame(head, data):
        keep = (head["idx"]["phase"] != 7) | (head["idx"]["kspace_encode_step_1"] % 3 == 2)
        return head[keep], data[keep]

    write_hdf5(edited(simulated[0], with_thin_frame), tmp_path / "scan.h5")
    for part in ("flow", "scores"):
        finished = run(main, tmp_path / "scan.h5", "-o", tmp_path / "out", "--only", part, "--model", "cg-sense")
        assert_refused(finished, "is undersampled")


def test_options_that_contradict_each_other_are_refused(full_file, tmp_path):
    assert_refused(run(main, full_file, "-o", tmp_path, "--sampling", "a.npy", "--rates", 3), "leave --rates")
    assert_refused(run(main, full_file, "other.h5", "-o", tmp_path, "--segmentation", "a.npy"), "belongs to one scan")


def test_a_challenge_cases_own_maps_are_kept_from_the_undersampled_scan(simulated, tmp_path):
    """Its pattern has no calibration lines, so only maps from the full data could unfold it."""
    truth = simulated[1]
    kspace = to_kspace(truth.images[:, :, None] * truth.maps, (3, 4, 5))
    kspace += 0.01 * complex_noise(kspace.shape, np.random.default_rng(0))
    params = "RR,resolution,spatial_order,VENC,venc_order\n900,5;5;8,RL;AP;FH,150,FH\n"
    write_case(tmp_path / "case", kspace, truth.maps, truth.roi, params, {1: None})
    np.save(tmp_path / "mask.npy", np.arange(40) % 2 == 0)
    np.save(tmp_path / "maps.npy", truth.maps)
    common = (tmp_path / "case", "-o", tmp_path / "out", "--sampling", tmp_path / "mask.npy", "--only", "flow")
    assert_refused(run(main, *common), "coil maps cannot be estimated")
    finished = run(main, *common, "--coil-maps", tmp_path / "maps.npy")
    assert (finished.exit_code, "R = 2 (mask.npy)" in finished.stdout) == (0, True)


def test_a_pattern_that_does_not_fit_gives_one_error_and_no_files(full_file, tmp_path):
    np.save(tmp_path / "mask.npy", MASK[..., :30])
    assert_refused(run(main, full_file, "-o", tmp_path / "out", "--sampling", tmp_path / "mask.npy"), "has the shape")
    assert not (tmp_path / "out").exists()


def test_a_verdict_does_not_load_pytorch(full_file, tmp_path):
    arguments = [full_file, "-o", tmp_path, "--only", "flow", "--rates", "2", "--model", "cg-sense"]
    finished = subprocess.run([sys.executable, "-X", "importtime", BIN / "flow-eval", *arguments], capture_output=True)
    imported = [line.rpartition(b"|")[2].strip() for line in finished.stderr.splitlines()]
    assert b"numpy" in imported
    assert b"torch" not in imported
    assert (tmp_path / "verdict.md").exists()


def test_the_picture_of_the_scores_is_upright(full_file):
    figure = Comparison(ScoredCase.from_file(full_file, "case")).figure({}, "case")
    left, right, bottom, top = (text.get_text() for text in figure.axes[0].texts)
    assert (left, right, bottom, top) == ("R", "L", "P", "A")
    assert figure.get_suptitle().endswith("axial")
