"""Raw data in other forms gives what the clean scan gives, or one clear refusal."""

import io
from dataclasses import replace

import h5py
import ismrmrd
import numpy as np
import pytest
from support import as_stream, assert_same_flow, edited, simulate, with_header

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.fourier import resize_centred, to_image, to_kspace
from flowinfer.runtime.readouts import Readouts, flag_mask
from flowinfer.train.simulation.coils import complex_noise
from flowinfer.train.simulation.protocol import Pattern

X, Y, Z = 12, 20, 7


@pytest.fixture(scope="module")
def full():
    return simulate(matrix=(X, Y, Z), frames=3, pattern=Pattern.FULL, rate=1)[0]


@pytest.fixture(scope="module")
def clean(full):
    return reconstruct(full)


def with_encoded_space(scan, **sizes):
    """The header with a larger encodedSpace at the same voxel size."""
    header = ismrmrd.xsd.CreateFromDocument(scan.header_xml)
    space = header.encoding[0].encodedSpace
    for axis, size in sizes.items():
        setattr(
            space.fieldOfView_mm, axis, getattr(space.fieldOfView_mm, axis) * size / getattr(space.matrixSize, axis)
        )
        setattr(space.matrixSize, axis, size)
    return replace(scan, header_xml=ismrmrd.xsd.ToXML(header).encode())


def oversample(head, data):
    head["center_sample"] = X
    return head, to_kspace(resize_centred(to_image(data, (2,)), (2 * X,), (2,)), (2,))


def shuffle(head, data):
    order = np.random.default_rng(0).permutation(len(head))
    return head[order], data[order]


def repeat_with_opposite_errors(head, data):
    error = complex_noise(data[:99].shape, np.random.default_rng(0))
    return np.concatenate([head, head[:99]]), np.concatenate([data[:99] + error, data[99:], data[:99] - error])


def add_discarded_samples(head, data):
    head["discard_pre"], head["discard_post"], head["center_sample"] = 3, 1, X // 2 + 3
    return head, np.pad(data, [(0, 0), (0, 0), (3, 1)], constant_values=1e3)


def reverse_alternate_lines(head, data):
    head["flags"][::2] |= flag_mask(ismrmrd.ACQ_IS_REVERSE)
    head["center_sample"][::2] = X - 1 - X // 2
    data[::2] = data[::2, :, ::-1].copy()


def mirror(head, data):
    for counter, size in (("kspace_encode_step_1", Y), ("kspace_encode_step_2", Z)):
        head["idx"][counter] = (2 * (size // 2) - head["idx"][counter].astype(int)) % size
    return head, np.roll(data[..., ::-1], 1, 2)


def shift_line_numbers(head, data):
    head["idx"]["kspace_encode_step_1"] += 5


def with_other_readouts(scan):
    others = [Readouts.of(np.full((2, 3, 50), 1e3)) for _ in range(8)]
    for block, flag in zip(others, (23, 24, 26, 27, 28, 29, 30, 31), strict=True):
        block.head["flags"] = flag_mask(flag)
    return replace(scan, blocks=[*others[:4], *scan.blocks[1:], *others[4:], scan.blocks[0]])


SIEMENS = "<acquisitionSystemInformation><systemVendor>SIEMENS</systemVendor></acquisitionSystemInformation><encoding>"
FORMS = {
    "any order": lambda scan: edited(scan, shuffle),
    "averages": lambda scan: edited(scan, repeat_with_opposite_errors),
    "discarded samples": lambda scan: edited(scan, add_discarded_samples),
    "reversed readouts": lambda scan: edited(scan, reverse_alternate_lines),
    "oversampling": lambda scan: with_encoded_space(edited(scan, oversample), x=2 * X),
    "oversampling that the header omits": lambda scan: edited(scan, oversample),
    "oversampling that is already removed": lambda scan: with_encoded_space(scan, x=2 * X),
    "Siemens": lambda scan: with_header(edited(scan, mirror), "<encoding>", SIEMENS),
    "another centre": lambda scan: with_header(edited(scan, shift_line_numbers), "<center>10<", "<center>15.0<"),
    "other readouts, and noise last": with_other_readouts,
    "unknown elements and a NUL": lambda scan: with_header(scan, "</ismrmrdHeader>", "<odd/></ismrmrdHeader>\0"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_result(form, full, clean):
    result = reconstruct(io.BytesIO(as_stream(FORMS[form](full))))
    assert_same_flow(result, clean, 0.05)
    np.testing.assert_allclose(result.magnitude, clean.magnitude, atol=1e-3)


def test_phase_oversampling_is_cut_off(full, clean):
    header = ismrmrd.xsd.CreateFromDocument(full.header_xml)
    space = header.encoding[0].reconSpace
    space.matrixSize.y, space.fieldOfView_mm.y = 15, space.fieldOfView_mm.y * 15 / Y
    result = reconstruct(replace(full, header_xml=ismrmrd.xsd.ToXML(header).encode()))
    np.testing.assert_array_equal(result.velocity, clean.velocity[:, :, :, 3:18])
    np.testing.assert_allclose(result.affine @ (0, 0, 0, 1), clean.affine @ (0, 3, 0, 1), atol=1e-4)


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


def test_whitening_silences_a_noisy_coil(full, clean):
    rng = np.random.default_rng(0)
    blocks = [Readouts(block.head, block.data.copy()) for block in full.blocks]
    for block in blocks:
        block.data[:, 0] += 2 * complex_noise(block.data[:, 0].shape, rng)
    bright = clean.magnitude > 0.4
    whitened, plain = (
        np.abs(reconstruct(replace(full, blocks=each)).velocity - clean.velocity)[:, bright].mean()
        for each in (blocks, blocks[1:])
    )
    assert whitened < 3 < 10 < plain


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
    "non-finite": lambda scan: edited(scan, lambda head, data: data.put(5, np.nan)),
    "all zero": lambda scan: edited(scan, lambda head, data: data.fill(0)),
    "encoding .set. 3 of 4 has no data": without("set", 3),
    "frame 1 has no data": without("phase", 1),
    "no image data": lambda scan: replace(scan, blocks=scan.blocks[:1]),
    "more than one slice": setting("slice", 1),
    "more than one repetition": setting("repetition", 1),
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
