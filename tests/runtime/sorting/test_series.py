"""Scans of several slices, repetitions or contrasts."""

from dataclasses import replace

import numpy as np
import pytest
from support import as_stream, assert_same_flow, decode, edited, run, simulate

from flowinfer.runtime import FlowError, read_result, reconstruct, reconstruct_all
from flowinfer.runtime.cli.infer import main
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern


def slices_at(heights_mm):
    """The slice counter follows the order given, and each slice has its own peak speed."""
    scans = []
    for number, height_mm in enumerate(heights_mm):

        def place(head, data, number=number, height_mm=height_mm):
            head["idx"]["slice"] = number
            head["position"] += height_mm * head["slice_dir"]

        scan, _ = simulate(
            matrix=(28, 20, 1), frames=4, encodings=2, pattern=Pattern.FULL, rate=1, peak_cm_s=50 + 30 * number
        )
        scans.append(edited(scan, place))
    return scans, replace(scans[0], blocks=[scans[0].blocks[0], *(scan.blocks[1] for scan in scans)])


def test_slices_are_stacked_by_position():
    apart, together = slices_at([0, 24, 12])
    stack = reconstruct(together)
    for z, number in enumerate((0, 2, 1)):
        alone = reconstruct(apart[number])
        np.testing.assert_allclose(stack.velocity[:, :, z], alone.velocity[:, :, 0], atol=0.2)
        np.testing.assert_allclose(stack.affine @ (3, 5, z, 1), alone.affine @ (3, 5, 0, 1), atol=1e-3)
    assert (stack.voxel_mm[2], stack.attributes["slice_thickness_mm"]) == pytest.approx((12, 8))


def test_slices_that_form_no_stack_get_a_folder_and_series_each(server, tmp_path):
    apart, together = slices_at([0, 10, 50])
    (tmp_path / "scan").write_bytes(as_stream(together))
    assert run(main, tmp_path / "scan", "-o", tmp_path, "--format", "h5").exit_code == 0
    for number, scan in enumerate(apart):
        assert_same_flow(read_result(tmp_path / f"slice-{number}" / "flow.h5"), reconstruct(scan), 0.2)
    assert "--overwrite" in run(main, tmp_path / "scan", "-o", tmp_path).stderr
    with pytest.raises(FlowError, match="reconstruct_all"):
        reconstruct(together)
    served = {getattr(item, "image_series_index", None) for item in decode(server.exchange(as_stream(together)))}
    assert served - {None} == {1, 2, 11, 12, 21, 22}


def twice(scan, counter, second):
    def repeat(head, data):
        again = head.copy()
        again["idx"][counter] = 1
        return np.concatenate([head, again]), np.concatenate([data, second(head, data)])

    return edited(scan, repeat)


def swap_two_encodings(head, data):
    swapped, encoding = data.copy(), head["idx"]["set"]
    swapped[encoding == 1], swapped[encoding == 2] = data[encoding == 2], data[encoding == 1]
    return swapped


@pytest.mark.parametrize(("counter", "options"), [("repetition", {}), ("contrast", {"encoding_counter": "set"})])
def test_repetitions_and_contrasts_stay_apart(counter, options, full, clean):
    first, second = reconstruct_all(twice(full, counter, swap_two_encodings), **options)
    assert (first.series_name, second.series_name) == (f"{counter}-0", f"{counter}-1")
    assert_same_flow(first, clean, 0.01)
    np.testing.assert_allclose(np.abs(second.images[[0, 2, 1, 3]]), np.abs(clean.images), atol=1e-3)


def test_each_repetition_has_its_own_warnings(full, clean, tmp_path):
    def noise(head, data):
        return np.abs(data).mean() * complex_noise(data.shape, np.random.default_rng(0))

    scan = twice(full, "repetition", noise)
    first, second = reconstruct_all(scan)
    assert first.remarks == clean.remarks
    assert "data residual" in second.remarks.warnings[0]
    (tmp_path / "scan").write_bytes(as_stream(scan))
    shown = run(main, tmp_path / "scan", "-o", tmp_path, "--format", "h5").stderr
    assert "Warning: repetition-1: the images leave a data residual" in shown


def test_repetitions_can_be_averaged(full, clean):
    result = reconstruct(twice(full, "repetition", lambda head, data: 3 * data), repetition_mode="average")
    np.testing.assert_allclose(result.magnitude, 2 * clean.magnitude, atol=1e-3)


def test_repetitions_without_phases_are_real_time_frames(full, clean):
    def in_real_time(head, data):
        head["idx"]["repetition"], head["idx"]["phase"] = head["idx"]["phase"].copy(), 0
        head["acquisition_time_stamp"] = 5000 + head["physiology_time_stamp"][:, 0]
        head["physiology_time_stamp"] = 0

    result = reconstruct(edited(full, in_real_time))
    assert_same_flow(result, clean, 0.01)
    np.testing.assert_allclose(result.times_ms, clean.times_ms)
