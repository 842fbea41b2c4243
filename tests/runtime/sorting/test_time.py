"""Frames get their true times, whatever the stamps count, and thin or empty ones are marked."""

import numpy as np
import pytest
from free_breathing import BEAT_TICKS, free_running
from hypothesis import given
from hypothesis import strategies as st
from raw_forms import with_vendor
from support import edited, simulate, with_header, with_parameters

from flowinfer.runtime import FlowError
from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.flow.timing import frame_durations_ms
from flowinfer.runtime.sorting.frames import frame_times_ms
from flowinfer.train.simulation.protocol import Pattern

FRAMES, LINES = 10, 16


def read(raw, **options):
    (scan,) = read_scans(raw, **options)
    return scan


@pytest.fixture(scope="module")
def cine():
    return simulate(matrix=(12, LINES, 1), frames=FRAMES, encodings=2, coils=2, pattern=Pattern.FULL, rate=1)[0]


def centres_ms(cycle_ms):
    return (np.arange(FRAMES) + 0.5) * cycle_ms / FRAMES


def stamped(scan, cycle_ms, tick_ms, vendor=""):
    def stamp(head, data):
        head["physiology_time_stamp"][:, 0] = np.rint(centres_ms(cycle_ms) / tick_ms)[head["idx"]["phase"]]

    return with_vendor(edited(scan, stamp), vendor) if vendor else edited(scan, stamp)


def keeping(scan, is_kept):
    return edited(scan, lambda head, data: (head[is_kept(head["idx"])], data[is_kept(head["idx"])]))


@pytest.mark.parametrize(
    ("vendor", "tick_ms", "cycle_ms"),
    [
        ("SIEMENS", 2.5, 1800),
        ("Siemens Healthineers", 2.5, 400),
        ("PHILIPS", 1, 400),
        ("Philips Medical Systems", 1, 900),
        ("", 2.5, 900),
        ("GE MEDICAL SYSTEMS", 1, 700),
        ("Our own", 1, 900),
        ("Our own", 2.5, 900),
    ],
)
def test_the_unit_follows_the_vendor_or_the_heart(vendor, tick_ms, cycle_ms, cine):
    scan = read(stamped(cine, cycle_ms, tick_ms, vendor))
    np.testing.assert_allclose(scan.acquired.times_ms, centres_ms(cycle_ms), atol=1.3)
    assert (scan.acquired.reading.tick_ms, scan.remarks.warnings) == (tick_ms, ())


@pytest.mark.parametrize(("vendor", "cycle_ms"), [("GE MEDICAL SYSTEMS", 500), ("", 750)])
def test_a_doubtful_unit_is_warned_of_and_can_be_stated(vendor, cycle_ms, cine):
    raw = stamped(cine, cycle_ms, 1, vendor)
    assert "--tick-ms" in read(raw).remarks.warnings[0]
    for scan in (read(raw, tick_ms=1), read(with_parameters(raw, TickMs="1"))):
        np.testing.assert_allclose(scan.acquired.times_ms, centres_ms(cycle_ms), atol=0.5)
        assert scan.remarks.warnings == ()


def test_a_cycle_that_no_heart_has_gives_no_durations(cine):
    assert np.isnan(frame_durations_ms(read(stamped(cine, 900, 1, "SIEMENS")).acquired.times_ms)).all()


@given(st.integers(0, 999), st.floats(0, 1), st.integers(1, 3))
def test_stamps_that_the_next_r_wave_has_reset(seed, share, last_frames):
    frame = np.arange(FRAMES).repeat(20)
    is_reset = (np.random.default_rng(seed).random(len(frame)) <= share) & (frame >= FRAMES - last_frames)
    true_ms = centres_ms(900)
    stamps_ms = true_ms[frame] - is_reset * (true_ms[-last_frames] - 5)
    np.testing.assert_allclose(frame_times_ms(frame, stamps_ms, FRAMES)[0], true_ms)


def test_a_first_frame_that_begins_before_its_r_wave():
    frame = np.arange(FRAMES).repeat(4)
    stamps_ms = np.r_[895, centres_ms(900)[frame[1:]]]
    np.testing.assert_allclose(frame_times_ms(frame, stamps_ms, FRAMES)[0], centres_ms(900))


def test_stamps_that_do_not_follow_the_frames_give_no_durations():
    frame = np.arange(FRAMES).repeat(50)
    times_ms, _ = frame_times_ms(frame, np.random.default_rng(0).uniform(0, 900, len(frame)), FRAMES)
    assert np.isnan(frame_durations_ms(times_ms)).all()


@pytest.mark.parametrize(("beat_ms", "warning"), [(900, ""), (1200, "lack the flow"), (700, "not the volume of one")])
def test_frames_are_compared_with_the_heartbeat(beat_ms, warning, cine):
    def run_clock(head, data):
        since = head["physiology_time_stamp"][:, 0]
        beats_per_line = 2 if beat_ms < 900 else 1
        line = head["idx"]["kspace_encode_step_1"].astype(int)
        head["acquisition_time_stamp"] = 5000 + line * beats_per_line * int(beat_ms / 2.5) + since
        since %= int(beat_ms / 2.5)

    scan = read(edited(stamped(cine, 900, 2.5), run_clock))
    assert scan.acquired.reading.cycle_ms == beat_ms
    assert [warning in line for line in scan.remarks.warnings] == ([True] if warning else [])


def test_philips_states_each_beats_length():
    raw = free_running((0, 0, 0))
    truth, head = read(raw), raw.blocks[0].head
    beat = (head["acquisition_time_stamp"] - head["acquisition_time_stamp"][0]) // BEAT_TICKS
    length_ms = 900 + 100 * np.sin(beat)
    stamps = head["physiology_time_stamp"]
    stamps[:, 0], stamps[:, 1] = (stamps[:, 0] + 1) * length_ms / BEAT_TICKS - 0.5, length_ms
    head["acquisition_time_stamp"] = 0
    scan = read(with_vendor(raw, "PHILIPS"))
    assert np.isin(scan.sampling.index, truth.sampling.index).mean() > 0.995
    assert scan.acquired.reading.cycle_ms == pytest.approx(900, abs=20)


@pytest.mark.parametrize("empty", [0, 6])
def test_an_empty_frame_keeps_its_place_and_time(empty, cine):
    scan = read(keeping(stamped(cine, 900, 2.5), lambda counters: counters["phase"] != empty))
    assert np.flatnonzero(~scan.sampling.mask.any((0, 2, 3))).tolist() == [empty]
    assert scan.acquired.reading.inferred_frames == (empty,)
    assert len(scan.acquired.frame_heads) == FRAMES
    np.testing.assert_allclose(scan.acquired.times_ms, centres_ms(900))
    assert "mostly inferred" in scan.remarks.warnings[0]


@pytest.mark.parametrize(("lines", "inferred"), [(0, (9,)), (7, (9,)), (9, ())])
def test_a_frame_that_is_thin_in_one_encoding_is_marked(lines, inferred, cine):
    def is_kept(counters):
        return (counters["phase"] < 9) | (counters["set"] == 0) | (counters["kspace_encode_step_1"] < lines)

    assert read(keeping(cine, is_kept)).acquired.reading.inferred_frames == inferred


def test_many_empty_frames_are_refused(cine):
    with pytest.raises(FlowError, match="4 of the 10 frames have no data"):
        read(keeping(cine, lambda counters: ~np.isin(counters["phase"], (1, 3, 5, 7))))


def test_frames_that_are_counted_from_one(cine):
    def count_from_one(head, data):
        head["idx"]["phase"] += 1

    start = cine.header_xml.decode().partition("<phase>")[2].partition("</maximum>")[0]
    raw = with_header(edited(cine, count_from_one), f"<phase>{start}", "<phase><minimum>1</minimum><maximum>10")
    np.testing.assert_array_equal(read(raw).samples, read(cine).samples)


@pytest.mark.parametrize("name", ["clean", "stamps-in-ms", "stamps-reset", "uneven-frames", "empty-frame"])
def test_the_mishaps_last_one_heartbeat(name, test_data):
    times_ms = read(test_data / "mishaps" / f"{name}.h5").acquired.times_ms
    assert frame_durations_ms(times_ms).sum() == pytest.approx(900)
