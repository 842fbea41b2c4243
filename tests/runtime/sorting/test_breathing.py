"""A scan during which the patient breathed comes out as the still one does."""

from dataclasses import replace

import numpy as np
import pytest
from free_breathing import SAGITTAL, TIMES_S, free_running, resting, restless, with_navigators
from raw_forms import with_vendor

from flowinfer.runtime import read_result, reconstruct
from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.readouts import Readouts
from flowinfer.runtime.writers.flow_h5 import write_result

STILL = (0, 0, 0)


def read(raw, **options):
    (scan,) = read_scans(raw, **options)
    return scan


def error(scan, truth):
    difference = scan.samples * scan.scale - truth.samples * truth.scale
    return np.linalg.norm(difference) / np.linalg.norm(truth.samples * truth.scale)


def assert_follows(breathing, depth):
    assert np.corrcoef(breathing.depth, depth(np.array(breathing.times_s)))[0, 1] > 0.97


@pytest.fixture(scope="module")
def still():
    return read(free_running(STILL, noise=0))


@pytest.mark.parametrize("shift", [(0, 0, -2.5), (0, 0, 2.5), (0, 0, -5), (0, 0, -0.7), (0, -2, -0.5), (1, 0, -1)])
def test_breathing_is_found_and_taken_out(shift, still):
    raw = free_running(shift)
    scan = read(raw)
    breathing = scan.acquired.reading.breathing
    assert_follows(breathing, resting)
    assert breathing.period_s == pytest.approx(4.3, abs=0.3)
    assert error(scan, still) < 0.45 * error(read(raw, breathing="off"), still)


def test_the_velocity_is_nearer_to_that_of_the_still_scan():
    options = {"model": "llr", "background": "off"}
    truth = reconstruct(free_running(STILL), **options)
    vessel = np.s_[0, :, 4, 7:10, 15:20]
    on, off = (reconstruct(free_running((0, 0, -4)), breathing=switch, **options) for switch in ("on", "off"))
    errors = [np.linalg.norm((each.velocity - truth.velocity)[vessel]) for each in (on, off)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("towards_head", [1, -1])
def test_without_a_rest_inspiration_is_where_tissue_moves_to_the_feet(towards_head):
    raw = free_running((0, 0, -2.5 * towards_head), restless, axes=SAGITTAL * towards_head)
    assert_follows(read(raw).acquired.reading.breathing, restless)


def drifting(raw):
    (block,) = raw.blocks
    gain = (1 + 0.2 * TIMES_S / TIMES_S[-1]) * np.exp(0.3j * TIMES_S / TIMES_S[-1])
    return replace(raw, blocks=[Readouts(block.head, (block.data * gain[:, None, None]).astype(np.complex64))])


STILL_SCANS = {
    "noisy": lambda: free_running(STILL, noise=3),
    "free of noise, so that the heartbeat is all there is": lambda: free_running(STILL, noise=0),
    "a centre line in step with the heart": lambda: free_running(STILL, centre_every=15, noise=0.01),
    "a drifting gain": lambda: drifting(free_running(STILL)),
    "a patient who slides": lambda: free_running(depth=lambda times_s: times_s / TIMES_S[-1]),
    "a still navigator": lambda: with_navigators(free_running(STILL), np.zeros_like),
}


@pytest.mark.parametrize("kind", STILL_SCANS)
def test_a_scan_without_breathing_loses_nothing(kind):
    raw = STILL_SCANS[kind]()
    on, off = read(raw), read(raw, breathing="off")
    assert "shows no breathing" in on.acquired.reading.breathing.reason
    np.testing.assert_array_equal(on.samples, off.samples)
    np.testing.assert_array_equal(on.sampling.counts, off.sampling.counts)


def test_breathing_is_told_from_a_drift_beside_it():
    assert_follows(read(drifting(free_running())).acquired.reading.breathing, resting)


def test_navigators_serve_where_the_centre_is_rare():
    raw, truth = free_running(centre_every=0), read(free_running(STILL, centre_every=0, noise=0))
    blind = read(raw)
    assert (blind.acquired.reading.breathing.source, blind.acquired.reading.breathing.compensated) == ("", False)
    scan = read(with_navigators(raw))
    assert scan.acquired.reading.breathing.source == "navigator"
    assert_follows(scan.acquired.reading.breathing, resting)
    assert error(scan, truth) < 0.5 * error(blind, truth)


def test_a_scan_without_a_running_clock_is_timed_by_its_heartbeats():
    raw = free_running()
    head = raw.blocks[0].head
    head["acquisition_time_stamp"], head["physiology_time_stamp"][:, 0] = 0, 2.5 * head["physiology_time_stamp"][:, 0]
    assert_follows(read(with_vendor(raw, "Philips")).acquired.reading.breathing, resting)


def test_repeats_count_the_readouts_and_deep_ones_for_less(still):
    assert still.sampling.repeats.sum() == len(TIMES_S)
    scan = read(free_running())
    shares = scan.sampling.repeats / still.sampling.repeats
    assert 0 < shares.min() < 0.3
    assert shares.max() == pytest.approx(1, abs=1e-3)
    assert scan.acquired.reading.breathing.efficiency == pytest.approx(scan.sampling.repeats.sum() / len(TIMES_S), 0.01)


def test_the_trace_is_stored_and_the_input_left_alone(tmp_path):
    raw = free_running()
    before = raw.blocks[0].data.copy()
    result = reconstruct(raw, model="zero-filled")
    write_result(result, tmp_path)
    assert read_result(tmp_path / "flow.h5").reading.breathing == result.reading.breathing
    assert result.reading.breathing.compensated
    np.testing.assert_array_equal(raw.blocks[0].data, before)


def test_the_chest_scans(test_data):
    breathing = read(test_data / "chest" / "breathing.h5").acquired.reading.breathing
    assert np.median(breathing.depth) < 0.4
    assert breathing.period_s == pytest.approx(4.2, abs=0.4)
    assert "neither" in read(test_data / "chest" / "gated.h5").acquired.reading.breathing.reason
