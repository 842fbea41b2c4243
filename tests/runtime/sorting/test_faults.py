"""Spikes and other faults are found and cost nothing, and what is real is never taken for one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from raw_forms import FORMS, repeat_with_opposite_errors
from support import edited, from_images, simulate

from flowinfer.runtime import FlowError
from flowinfer.runtime.chain import read_scans
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern

READOUT, LINES, PARTITIONS = 32, 24, 10


def read(raw):
    (scan,) = read_scans(raw)
    return scan


def in_raw_units(scan):
    return scan.samples * np.float32(scan.scale)


@pytest.fixture(scope="module")
def sound():
    return simulate(matrix=(READOUT, LINES, PARTITIONS), frames=8, rate=6, snr=100)[0]


def centre_row(head, encoding=1, frame=2):
    counters = head["idx"]
    distance = np.hypot(counters["kspace_encode_step_1"] - LINES / 2, counters["kspace_encode_step_2"] - PARTITIONS / 2)
    return np.where((counters["set"] == encoding) & (counters["phase"] == frame), distance, np.inf).argmin()


def assert_only_lost(scan, truth, count):
    """The other samples are those of the sound scan."""
    is_kept = np.isin(truth.sampling.index, scan.sampling.index)
    assert (np.count_nonzero(~is_kept), scan.acquired.reading.bad_readouts) == (count, count)
    np.testing.assert_allclose(in_raw_units(scan), in_raw_units(truth)[is_kept], atol=1e-4)


@given(st.integers(0, 10**6), st.sampled_from([0.5, 5, 1e3]), st.booleans())
def test_three_spikes_are_taken_out(sound, seed, size, on_all_coils):
    rng, energies = np.random.default_rng(seed), []
    # The very top of the echo may hide a spike that is weaker than the peak of k-space.
    samples = np.flatnonzero(np.abs(np.arange(READOUT) - READOUT // 2) > (2 if size < 1 else -1))

    def spike(head, data):
        before, peak = data.copy(), np.abs(data).max()
        for row in rng.choice(len(data), 3, replace=False):
            coils = slice(None) if on_all_coils else rng.integers(data.shape[1])
            data[row, coils, rng.choice(samples)] += size * peak * np.exp(2j * np.pi * rng.random())
        energies.append(np.square(np.abs(data - before)).sum() / size**2)

    scan, truth = read(edited(sound, spike)), read(sound)
    assert scan.acquired.reading.bad_readouts == 3
    kept = in_raw_units(truth)[np.isin(truth.sampling.index, scan.sampling.index)]
    assert np.square(np.abs(in_raw_units(scan) - kept)).sum() < 0.01 * energies[0]


@pytest.mark.parametrize("sample", [3, READOUT // 2, READOUT // 2 + 5])
@pytest.mark.parametrize("oversampled", [False, True])
def test_a_spike_costs_the_centre_line_only_one_sample(sample, oversampled, sound):
    def spike(head, data):
        data[centre_row(head), :, (1 + oversampled) * sample + oversampled] += 2 * np.abs(data).max()

    def oversample(head, data):
        head["center_sample"] = READOUT
        image = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(data, 2)), 2)
        wide = np.pad(image, [(0, 0), (0, 0), (READOUT // 2, READOUT // 2)])
        return head, np.fft.fftshift(np.fft.fft(np.fft.ifftshift(wide, 2)), 2)

    raw = edited(sound, oversample) if oversampled else sound
    scan, truth = read(edited(raw, spike)), read(raw)
    assert scan.remarks.notes == ("a spike was taken out of 1 readout(s)",)
    np.testing.assert_allclose(in_raw_units(scan), in_raw_units(truth), atol=0.05 * np.abs(in_raw_units(truth)).max())


FAULTS = {
    "not a number": lambda values, peak: np.where(np.arange(READOUT) == 5, np.nan, values),
    "infinite": lambda values, peak: np.full_like(values, np.inf),
    "near the largest float": lambda values, peak: np.full_like(values, 3e38),
    "noise": lambda values, peak: values + peak / 3 * complex_noise(values.shape, np.random.default_rng(0)),
    "the wrong gain": lambda values, peak: 20 * values,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("at_centre", [False, True])
def test_a_bad_readout_is_left_out(fault, at_centre, sound):
    def spoil(head, data):
        row = centre_row(head) if at_centre else 700
        data[row] = FAULTS[fault](data[row], np.abs(data).max())

    scan = read(edited(sound, spoil))
    assert_only_lost(scan, read(sound), 1)
    assert scan.remarks.notes == ("1 faulty readout(s) were left out",)


def test_a_burst_of_noise_is_left_out_with_a_warning(sound):
    def burst(head, data):
        data[400:430] += np.abs(data).max() / 3 * complex_noise(data[400:430].shape, np.random.default_rng(0))

    scan = read(edited(sound, burst))
    assert_only_lost(scan, read(sound), 30)
    assert "30 readouts were faulty" in scan.remarks.warnings[-1]


def test_a_fault_is_left_out_before_repeats_are_averaged(sound):
    def repeat_badly(head, data):
        row = [centre_row(head)]
        return np.concatenate([head, head[row]]), np.concatenate([data, 20 * data[row]])

    scan = read(edited(sound, repeat_badly))
    assert scan.sampling.repeats is None
    np.testing.assert_allclose(in_raw_units(scan), in_raw_units(read(sound)), atol=1e-4)


def test_repeats_are_averaged_and_counted(full):
    scan = read(edited(full, repeat_with_opposite_errors))
    np.testing.assert_allclose(in_raw_units(scan), in_raw_units(read(full)), atol=1e-5)
    assert scan.sampling.repeats.tolist() == [2] * 99 + [1] * (len(scan.samples) - 99)


def test_a_scan_that_is_largely_not_finite_is_refused(sound):
    with pytest.raises(FlowError, match="non-finite"):
        read(edited(sound, lambda head, data: data[::3, 0].fill(np.nan)))


@given(
    st.integers(0, 999),
    st.sampled_from(list(Pattern)),
    st.sampled_from([(16, 20, 8), (40, 32, 1)]),
    st.sampled_from([1, 2, 6]),
    st.sampled_from([5, 1e4]),
)
def test_sound_scans_with_fast_jets_raise_no_alarm(seed, pattern, matrix, frames, snr):
    rate = 1 if pattern is Pattern.FULL else 3
    raw, _ = simulate(matrix=matrix, frames=frames, pattern=pattern, rate=rate, snr=snr, seed=seed, peak_cm_s=400)
    assert [scan.acquired.reading.bad_readouts for scan in read_scans(raw)] == [0]


@pytest.mark.parametrize("form", FORMS)
def test_no_form_of_raw_data_raises_an_alarm(form, full):
    assert read(FORMS[form](full)).acquired.reading.bad_readouts == 0


@pytest.mark.parametrize("shape", ["uniform", "grid", "tube along the readout"])
@pytest.mark.parametrize("frames", [1, 8])
def test_phantoms_with_sharp_peaks_in_kspace_raise_no_alarm(shape, frames):
    z, y, x = np.indices((6, 16, 16))
    image = {"uniform": x >= 0, "grid": (x % 4 > 0) & (y % 4 > 0), "tube along the readout": np.hypot(z - 3, y - 8) < 3}
    images = np.tile(image[shape].astype(complex), (2, frames, 1, 1, 1))
    images[1, frames // 2] *= np.exp(3j * (np.hypot(z - 3, y - 8) < 3))
    assert read(from_images(images)).acquired.reading.bad_readouts == 0


def test_only_the_spike_is_found_in_the_test_data(test_data):
    paths = [*test_data.glob("*/*.h5"), test_data / "twix" / "gre.dat"]
    found = {path.name: scan.acquired.reading.bad_readouts for path in paths for scan in read_scans(path)}
    assert {name: count for name, count in found.items() if count} == {"spike.h5": 1}
