"""Headers whose sizes and centres do not quite fit their counters."""

import numpy as np
import pytest
from raw_forms import with_vendor
from support import edited, with_header

from flowinfer.runtime import FlowError
from flowinfer.runtime.chain import read_scans


def read(raw, **options):
    (scan,) = read_scans(raw, **options)
    return scan


def test_a_centre_that_was_rounded_down_costs_no_line(full):
    np.testing.assert_array_equal(read(with_header(full, "<center>10<", "<center>9<")).samples, read(full).samples)


def test_philips_partial_fourier_is_placed_by_the_echo(full):
    def cut(head, data, renumber):
        head, data = head[kept := head["idx"]["kspace_encode_step_1"] >= 8], data[kept]
        head["idx"]["kspace_encode_step_1"] -= 8 * renumber
        return head, data

    raw = with_header(edited(full, lambda head, data: cut(head, data, True)), "<center>10<", "<center>6<")
    truth = read(edited(full, lambda head, data: cut(head, data, False)))
    # The strongest line may be the centre's neighbour. That only tilts the phase of all encodings alike.
    np.testing.assert_allclose(read(with_vendor(raw, "PHILIPS")).sampling.index, truth.sampling.index, atol=1)


def test_a_matrix_that_is_smaller_than_the_headers_own_limits_is_warned_of(full):
    assert "4 lines within" in read(with_header(full, "<y>20</y>", "<y>16</y>")).remarks.warnings[0]


@pytest.mark.parametrize("counter", ["average", "repetition"])
def test_encodings_may_be_in_another_counter(counter, full):
    def move(head, data):
        head["idx"][counter], head["idx"]["set"] = head["idx"]["set"].copy(), 0

    np.testing.assert_array_equal(read(edited(full, move), encoding_counter=counter).samples, read(full).samples)


def test_slices_that_no_counter_tells_apart_are_not_averaged_in_silence(full):
    def with_second(change):
        def add(head, data):
            other = head.copy()
            change(other)
            return np.concatenate([head, other]), np.concatenate([data, data])

        return edited(full, add)

    def turn(head):
        head["read_dir"], head["phase_dir"] = head["phase_dir"].copy(), head["read_dir"].copy()

    with pytest.raises(FlowError, match="differ in orientation"):
        read(with_second(turn))
    assert "40 mm apart" in read(with_second(lambda head: head["position"].__iadd__((40, 0, 0)))).remarks.warnings[0]
