"""Raw data in other forms gives what the clean scan gives, or one clear refusal."""

import io
from dataclasses import replace
from itertools import product

import h5py
import ismrmrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ismrmrd.serialization import ProtocolSerializer
from raw_forms import FORMS, STAGES, Y
from support import as_stream, assert_same_flow, decode, edited, simulate, with_header

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.data.readouts import Readouts, flag_mask
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern


def assert_same_result(result, clean):
    assert_same_flow(result, clean, 0.05)
    np.testing.assert_allclose(
        result.magnitude / result.magnitude.max(), clean.magnitude / clean.magnitude.max(), atol=1e-3
    )


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_result(form, full, clean):
    assert_same_result(reconstruct(io.BytesIO(as_stream(FORMS[form](full)))), clean)


@given(st.tuples(*(st.sampled_from([None, *stage]) for stage in STAGES)), st.booleans())
def test_any_mix_of_forms_gives_the_same_result(full, clean, tmp_path_factory, forms, as_hdf5):
    for form in filter(None, forms):
        full = FORMS[form](full)
    path = tmp_path_factory.mktemp("mix") / "scan"
    if as_hdf5:
        write_hdf5(replace(full, header_xml=full.header_xml.partition(b"\0")[0]), path)
    else:
        path.write_bytes(as_stream(full))
    assert_same_result(reconstruct(path), clean)


def test_waveforms_between_readouts_are_skipped(full, clean):
    stream = io.BytesIO()
    with ProtocolSerializer(stream) as writer:
        for item in decode(as_stream(full)):
            writer.serialize(item)
            writer.serialize(ismrmrd.Waveform.from_array(np.ones((2, 5), np.uint32)))
    assert_same_result(reconstruct(io.BytesIO(stream.getvalue())), clean)


@pytest.mark.parametrize("axis", ["x", "y"])
def test_an_asymmetric_echo_and_partial_fourier_are_placed_right(axis, full):
    def zeroed(head, data):
        data[(..., slice(3)) if axis == "x" else head["idx"]["kspace_encode_step_1"] < 4] = 0

    def cut(head, data):
        if axis == "x":
            head["center_sample"] -= 3
            return head, data[..., 3:]
        head, data = head[kept := head["idx"]["kspace_encode_step_1"] >= 4], data[kept]
        head["idx"]["kspace_encode_step_1"] -= 4
        return head, data

    partial = with_header(edited(full, cut), "<center>10<", "<center>10<" if axis == "x" else "<center>6<")
    assert_same_result(reconstruct(partial), reconstruct(edited(full, zeroed)))


def test_rejected_beats_are_counted(full):
    beats = reconstruct(FORMS["retrospective gating"](full)).attributes["heartbeats"]
    assert (beats["count"], beats["rejected"]) == (11, 1)
    assert beats["median_ms"] == pytest.approx(900, abs=50)


@pytest.mark.parametrize("mirrored", [False, True])
def test_separate_reference_lines_unfold_a_regular_scan(mirrored):
    scan, truth = simulate(matrix=(16, 48, 8), frames=2, pattern=Pattern.FULL, rate=1, coils=10, snr=200)
    head, data = scan.blocks[1].head, scan.blocks[1].data
    central = np.abs(head["idx"]["kspace_encode_step_1"].astype(int) - 24) <= 10
    lines = Readouts(head[central], 7 * data[central, :, 2:15])
    lines.head["flags"], lines.head["number_of_samples"], lines.head["center_sample"] = flag_mask(20), 13, 6
    lines.head["idx"]["kspace_encode_step_1"] -= 14
    folded = edited(scan, every_second_line)
    result = reconstruct(
        replace(folded, blocks=[lines, *folded.blocks]), fourier="mirrored" if mirrored else "standard"
    )
    magnitude = np.roll(result.magnitude[:, ::-1, ::-1, ::-1], 1, (1, 2, 3)) if mirrored else result.magnitude
    assert "separate reference" in result.attributes["notes"][0]
    assert np.corrcoef(magnitude.ravel(), truth.magnitude.ravel())[0, 1] > 0.97


@pytest.mark.parametrize(
    ("axis", "size", "kept", "corner"),
    [("y", 15, np.s_[..., 3:18, :], (0, 3, 0, 1)), ("z", 4, np.s_[..., 1:5, :, :], (0, 0, 1, 1))],
)
def test_phase_and_slice_oversampling_is_cut_off(axis, size, kept, corner, full, clean):
    header = ismrmrd.xsd.CreateFromDocument(full.header_xml)
    space = header.encoding[0].reconSpace
    setattr(space.fieldOfView_mm, axis, getattr(space.fieldOfView_mm, axis) * size / getattr(space.matrixSize, axis))
    setattr(space.matrixSize, axis, size)
    result = reconstruct(replace(full, header_xml=ismrmrd.xsd.ToXML(header).encode()))
    np.testing.assert_array_equal(result.images, clean.images[kept])
    np.testing.assert_allclose(result.affine @ (0, 0, 0, 1), clean.affine @ corner, atol=1e-4)


def test_a_finer_recon_space_interpolates(full, clean):
    header = ismrmrd.xsd.CreateFromDocument(full.header_xml)
    header.encoding[0].reconSpace.matrixSize.y = 2 * Y
    result = reconstruct(replace(full, header_xml=ismrmrd.xsd.ToXML(header).encode()))
    np.testing.assert_allclose(result.images[:, :, :, ::2], clean.images, atol=1e-4)
    np.testing.assert_allclose(result.affine @ (0, 2, 0, 1), clean.affine @ (0, 1, 0, 1), atol=1e-4)


def test_a_zero_filled_grid_counts_as_undersampled(full):
    def skipped(head):
        return np.random.default_rng(0).random(len(head)) < 0.5

    def blank(head, data):
        data[skipped(head)] = 0

    sparse = reconstruct(edited(full, lambda head, data: (head[~skipped(head)], data[~skipped(head)])))
    np.testing.assert_array_equal(reconstruct(edited(full, blank)).velocity, sparse.velocity)


def test_files_and_streams_agree(scan, scan_file, result, tmp_path):
    misnamed = tmp_path / "flüssig 1.h5"
    misnamed.write_bytes(as_stream(scan))
    for source in (scan_file, str(misnamed), io.BytesIO(scan_file.read_bytes())):
        np.testing.assert_array_equal(reconstruct(source).velocity, result.velocity)


def test_the_formats_own_library_reads_our_files(scan, scan_file):
    with ismrmrd.Dataset(scan_file, create_if_needed=False, mode="r") as dataset:
        assert ismrmrd.xsd.CreateFromDocument(dataset.read_xml_header()).encoding[0].reconSpace.matrixSize.y == 24
        last = dataset.read_acquisition(dataset.number_of_acquisitions() - 1)
    np.testing.assert_array_equal(last.data, scan.blocks[-1].data[-1])
    assert (last.idx.set, last.idx.phase) == (3, 5)


@pytest.mark.parametrize(("fault", "has_noise_scan"), list(product(["noisy", "dead"], [True, False])))
def test_a_faulty_coil_does_no_harm(fault, has_noise_scan, full, clean):
    rng = np.random.default_rng(0)
    blocks = [Readouts(block.head, block.data.copy()) for block in full.blocks]
    for block in blocks:
        block.data[:, 0] = block.data[:, 0] + 2 * complex_noise(block.data[:, 0].shape, rng) if fault == "noisy" else 0
    result = reconstruct(replace(full, blocks=blocks[not has_noise_scan :]))
    assert np.abs(result.velocity - clean.velocity)[:, clean.magnitude > 0.4].mean() < 3


def test_the_noise_scan_may_be_another_file(full, clean, tmp_path):
    write_hdf5(replace(full, blocks=full.blocks[:1]), tmp_path / "noise.h5")
    without = replace(full, blocks=full.blocks[1:])
    assert_same_result(reconstruct(without, noise_scan=tmp_path / "noise.h5"), clean)
    assert not reconstruct(without).attributes["noise_whitened"]


def adjustment_scan(full):
    """Noise, and a small image of other coils that nothing marks as an adjustment."""
    small = simulate(matrix=(4, 6, 2), frames=1, encodings=1, coils=2, pattern=Pattern.FULL, rate=1)[0]
    return replace(small, blocks=[full.blocks[0], *small.blocks[1:]])


def one_file(scans, form, path):
    if form != "hdf5":
        streams = [as_stream(scan) for scan in scans]
        path.write_bytes(b"".join(each[: -2 if form == "one CLOSE" else None] for each in streams[:-1]) + streams[-1])
        return path
    with h5py.File(path, "w") as file:
        for number, scan in enumerate(scans, 9):
            write_hdf5(scan, path.with_name("part"))
            with h5py.File(path.with_name("part")) as part:
                part.copy("dataset", file, f"dataset_{number}")
    return path


@pytest.mark.parametrize("form", ["hdf5", "streams", "one CLOSE"])
def test_the_flow_scan_is_found_among_measurements(form, full, clean, tmp_path):
    adjustment, flow = adjustment_scan(full), replace(full, blocks=full.blocks[1:])
    assert_same_result(reconstruct(one_file([adjustment, flow], form, tmp_path / "a")), clean)
    noise = replace(full, blocks=full.blocks[:1])
    assert_same_result(reconstruct(one_file([noise, flow, noise], form, tmp_path / "c")), clean)
    path = one_file([adjustment, FORMS["Siemens"](flow), flow], form, tmp_path / "b")
    with pytest.raises(FlowError, match="2 and 3 are both flow scans"):
        reconstruct(path)
    assert reconstruct(path, measurement=3).attributes["fourier"] == "standard"
    with pytest.raises(FlowError, match="holds 3"):
        reconstruct(path, measurement=4)


def setting(name, value, rows=slice(-1, None)):
    def edit(head, data):
        (head["idx"] if name in head["idx"].dtype.names else head)[name][rows] = value

    return lambda scan: edited(scan, edit)


def without(counter, value):
    return lambda scan: edited(scan, lambda head, data: (head[keep := head["idx"][counter] != value], data[keep]))


def every_second_line(head, data):
    keep = head["idx"]["kspace_encode_step_1"] % 2 == 0
    return head[keep], data[keep]


REFUSALS = {
    "only Cartesian": lambda scan: with_header(scan, ">cartesian<", ">radial<"),
    "carry a trajectory": setting("trajectory_dimensions", 2),
    "non-finite": lambda scan: edited(scan, lambda head, data: data[:, 0, 0].fill(np.nan)),
    "all zero": lambda scan: edited(scan, lambda head, data: data.fill(0)),
    "encoding .set. 3 of 4 has no data": without("set", 3),
    "no image data": lambda scan: replace(scan, blocks=scan.blocks[:1]),
    "--encoding-counter": setting("contrast", 1),
    "--repetition-mode average": setting("repetition", 1),
    "no times after the trigger": lambda scan: replace(
        setting("physiology_time_stamp", 0, slice(None))(scan), parameters={"retroFrames": 3}
    ),
    "limit of 7 encodings": setting("set", 60000),
    "outside the header's encoded matrix": setting("kspace_encode_step_1", 500, slice(None, None, 2)),
    "the limit is": lambda scan: with_header(scan, "<y>20</y>", "<y>60000</y>"),
    "positive matrixSize": lambda scan: with_header(scan, "<y>20</y>", "<y>0</y>"),
    "not valid XML": lambda scan: with_header(scan, "</encoding>", ""),
    "DTD or entities": lambda scan: with_header(scan, "<ismrmrdHeader", '<!DOCTYPE a [<!ENTITY b "c">]><ismrmrdHeader'),
    "coil maps cannot be estimated": lambda scan: edited(scan, every_second_line),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unusable_scans_are_refused(message, full):
    with pytest.raises(FlowError, match=message):
        reconstruct(REFUSALS[message](full))


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9999])
def test_cut_files_are_refused(share, scan, scan_file, tmp_path):
    for whole in (scan_file.read_bytes(), as_stream(scan)):
        (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(FlowError, match="cut short"):
            reconstruct(tmp_path / "cut")


def test_foreign_hdf5_is_refused(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["dataset/xml"], file["dataset/data"] = "text", np.zeros(4)
    with pytest.raises(FlowError, match="no ISMRMRD raw data"):
        reconstruct(tmp_path / "other.h5")


def test_two_scans_that_a_converter_appended_are_not_averaged(full, tmp_path):
    first, second = (setting("measurement_uid", uid, slice(None))(full) for uid in (358, 359))
    write_hdf5(replace(full, blocks=[*first.blocks, *second.blocks]), tmp_path / "twice.h5")
    with pytest.raises(FlowError, match="several measurements"):
        reconstruct(tmp_path / "twice.h5")


def test_a_file_that_the_caller_has_open(scan_file, result):
    with h5py.File(scan_file):
        assert_same_flow(reconstruct(scan_file), result)
