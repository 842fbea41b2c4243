"""Siemens twix: an analytic flow scan in files that are built here, and a real file without flow."""

import contextlib
import io
import tracemalloc
from dataclasses import replace

import ismrmrd
import numpy as np
import pytest
import twix_files as twix
import twixtools
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_stream, assert_refused, run
from twix_files import Line, flow_lines, flow_protocol, flow_twix, header_bytes, measurement_bytes, twix_bytes

from flowinfer.runtime import FlowError, read_result, reconstruct
from flowinfer.runtime.cli.convert import main as convert
from flowinfer.runtime.cli.infer import main as infer
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import flag_mask
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.runtime.readers.twix_header import direction_proposal

# The blob is all that there is, so a background fit would take its velocity for an offset.
PLAIN = {"model": "cg-sense", "background": "off"}
STATED = PLAIN | {"directions": "phase,read,slice"}


def read(data, measurement=None):
    with open_scan(io.BytesIO(data), measurement) as scan:
        return replace(scan, blocks=list(scan.blocks))


def blob_centre_mm(result):
    weights = result.magnitude[0] ** 4
    index = [(weights * along).sum() / weights.sum() for along in np.indices(weights.shape)[::-1]]
    return (result.affine @ [*index, 1])[:3]


def assert_shows_the_blob(result):
    np.testing.assert_allclose(blob_centre_mm(result), twix.BLOB_MM, atol=0.3)
    np.testing.assert_allclose(result.voxel_mm, 5, rtol=1e-5)
    peak = np.unravel_index(result.magnitude[0].argmax(), result.mask.shape)
    np.testing.assert_allclose(result.velocity[:, :, *peak].T, twix.VELOCITY_CM_S, atol=0.5)
    np.testing.assert_allclose(np.diff(result.times_ms), 2.5 * twix.FRAME_TICKS, rtol=0.01)


@pytest.mark.parametrize("is_vb", [False, True])
def test_a_flow_scan_gives_its_position_velocity_and_timing(is_vb, tmp_path):
    lines = flow_lines()
    long_protocol = flow_protocol() | {"tComment": "x" * 10_000}  # The library knows VB by a header's length.
    measurement = measurement_bytes(header_bytes(long_protocol), lines, is_vb)
    path = tmp_path / "meas.dat"
    path.write_bytes(measurement if is_vb else twix_bytes(measurement))
    assert_shows_the_blob(reconstruct(path, **STATED))
    # The file is laid out as the library's own reader expects.
    stored = twixtools.read_twix(str(path), parse_pmu=False, parse_geometry=False, verbose=False)[-1]["mdb"]
    np.testing.assert_array_equal([each.data for each in stored], np.complex64([line.data for line in lines]))
    assert [each.mdh.Counter.Set for each in stored] == [line.counters["set"] for line in lines]


def test_directions_are_proposed_but_never_taken_as_stated():
    parameters = Header(read(flow_twix()).header_xml).user_parameters
    assert parameters == {
        "VENC_0": "150",
        "VENC_1": "100",
        "VENC_2": "80",
        "ProposedVelocityDirections": "phase,read,slice",
    }
    with pytest.raises(FlowError, match="--directions phase,read,slice"):
        reconstruct(io.BytesIO(flow_twix()), **PLAIN)


def test_inspect_shows_the_proposal_and_nothing_of_the_patient(tmp_path):
    (tmp_path / "meas.dat").write_bytes(flow_twix())
    shown = run(infer, tmp_path / "meas.dat", "--inspect").output
    assert "proposes --directions phase,read,slice. It states no signs" in shown
    assert "Müller" not in shown


def test_a_cohort_of_twix_files_lists_what_it_skips(tmp_path):
    for name, data in (("a.dat", flow_twix()), ("b.dat", flow_twix()), ("c.raw", bytes(99))):
        (tmp_path / name).write_bytes(data)
    options = [f"--{name}={value}" for name, value in STATED.items()]
    finished = run(infer, tmp_path, "-o", tmp_path / "out", "--format", "h5", *options)
    assert finished.exit_code == 0
    assert "c.raw: Philips raw data" in finished.stderr
    for name in "ab":
        assert_shows_the_blob(read_result(tmp_path / "out" / name / "flow.h5"))


def test_an_unknown_direction_code_gives_no_proposal():
    scan = read(flow_twix({"sAngio.sFlowArray.asElm[1].nDir": 8}))
    assert direction_proposal(Header(scan.header_xml)) == ""


@pytest.mark.parametrize(
    ("protocol", "sampling"),
    [
        pytest.param({}, {"lines": range(-4, 6), "partitions": range(-3, 4)}, id="partial Fourier"),
        pytest.param({"sKSpace.lPhaseEncodingLines": 10}, {"lines": range(-5, 5)}, id="phase resolution"),
        pytest.param(
            {"sKSpace.lPhaseEncodingLines": 18, "sKSpace.dPhaseOversamplingForDialog": 0.5},
            {"lines": range(-9, 9), "fov_mm": (160, 90, 40)},
            id="phase oversampling",
        ),
        pytest.param(
            {"sKSpace.lPartitions": 10, "sKSpace.dSliceOversamplingForDialog": 0.25},
            {"partitions": range(-5, 5), "fov_mm": (160, 60, 50)},
            id="slice oversampling",
        ),
    ],
)
def test_protocol_options_leave_the_geometry_right(protocol, sampling):
    result = reconstruct(io.BytesIO(flow_twix(protocol, flow_lines(**sampling))), **STATED)
    assert result.mask.shape == (8, 12, 16)
    assert_shows_the_blob(result)


def test_a_2d_scan_through_the_plane():
    protocol = {
        "sKSpace.ucDimension": 2,
        "sSliceArray.asSlice[0].dThickness": 6,
        "sAngio.sFlowArray.lSize": 1,
        "sAngio.sFlowArray.asElm[0].nDir": 4,
    }
    data = flow_twix(protocol, flow_lines(partitions=range(1), axes=[twix.SLICE]))
    assert "proposes --directions slice." in direction_proposal(Header(read(data).header_xml))
    result = reconstruct(io.BytesIO(data), **PLAIN, directions="slice")
    np.testing.assert_allclose(result.voxel_mm, [5, 5, 6], rtol=1e-5)
    np.testing.assert_allclose(blob_centre_mm(result), twix.BLOB_MM - 4 * twix.SLICE, atol=0.3)
    np.testing.assert_allclose(result.velocity[0, :, 0, 5, 10], twix.VELOCITY_CM_S @ twix.SLICE, atol=0.5)


def test_retro_gated_frames_come_from_the_time_stamps():
    lines = flow_lines()
    for line in lines:
        line.counters["phase"] = 0
    protocol = {"sPhysioImaging.lMethod1": 8, "sPhysioImaging.lRetroGatedImages": 3, "sPhysioImaging.lPhases": 5}
    assert_shows_the_blob(reconstruct(io.BytesIO(flow_twix(protocol, lines)), **STATED))


def test_other_readouts_and_waveforms_are_kept_out_of_the_images():
    lines = flow_lines()
    junk = np.full((3, 32), 50)
    others = [
        Line(bytes(range(100)), twix.SYNCDATA),
        Line(np.full((1, 20), 50), twix.RTFEEDBACK),
        replace(lines[600], data=junk, flags=twix.DUMMY),
    ]
    for line in lines[500:700]:
        line.flags = twix.PATREF | twix.PATREF_AND_IMAGE
    for line in lines[1::2]:  # Sample 0 has no mirror image, but also next to no signal.
        line.data, line.flags = np.roll(line.data[:, ::-1], 1, 1), line.flags | twix.REFLECT
    data = flow_twix(lines=[*others, *lines[:300], *others, *lines[300:], *others])
    assert_shows_the_blob(reconstruct(io.BytesIO(data), **STATED))
    flags = np.concatenate([block.head["flags"] for block in read(data).blocks])
    assert np.count_nonzero(flags & flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)) == 200
    assert not (flags & flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)).any()


def with_adjustment(*scans):
    body_coil = [replace(line, data=line.data[:2]) for line in flow_lines()[:20]]
    adjustment = measurement_bytes(header_bytes({}, "AdjCoilSens"), [*twix.noise_lines(), *body_coil])
    return twix_bytes(adjustment, *scans)


def test_the_noise_comes_from_the_adjustment_measurement():
    flow = measurement_bytes(header_bytes(flow_protocol()), flow_lines())
    noise, *images = read(with_adjustment(flow)).blocks
    assert noise.flagged(ismrmrd.ACQ_IS_NOISE_MEASUREMENT).all()
    np.testing.assert_array_equal(noise.data, np.complex64([line.data for line in twix.noise_lines()]))
    assert sum(map(len, images)) == len(flow_lines())
    result = reconstruct(io.BytesIO(with_adjustment(flow)), **STATED)
    assert result.attributes["noise_whitened"]
    assert_shows_the_blob(result)

    with pytest.raises(FlowError, match="2 and 3 are both flow scans"):
        read(with_adjustment(flow, flow))
    assert len(read(with_adjustment(flow, flow), measurement=3).blocks) == 1 + len(images)


def test_a_twix_file_can_be_sent_as_a_stream():
    assert_shows_the_blob(reconstruct(io.BytesIO(as_stream(read(flow_twix()))), **STATED))


def test_flow_convert_stores_the_directions_and_drops_the_patient(tmp_path):
    (tmp_path / "meas.dat").write_bytes(flow_twix())
    arguments = (tmp_path / "meas.dat", "-o", tmp_path / "scan.h5")
    assert run(convert, *arguments, "--directions", "phase,read,slice").exit_code == 0
    assert_shows_the_blob(reconstruct(tmp_path / "scan.h5", **PLAIN))
    assert b"00123" not in (tmp_path / "scan.h5").read_bytes()

    assert run(convert, *arguments, "--keep-patient", "--overwrite").exit_code == 0
    with ismrmrd.Dataset(tmp_path / "scan.h5", create_if_needed=False, mode="r") as dataset:
        patient = ismrmrd.xsd.CreateFromDocument(dataset.read_xml_header()).subjectInformation
        assert dataset.read_acquisition(0).sample_time_us == pytest.approx(4.2)
    assert (patient.patientName, patient.patientID) == ("Müller^<A&B>", "00123")
    assert str(patient.patientBirthdate) == "1980-02-29"
    assert_refused(run(convert, *arguments, "--overwrite", "--frame-ms", 40), "cannot be used with a twix file")


def test_memory_does_not_grow_with_the_file(tmp_path):
    line = twix.line_bytes(Line(np.ones((8, 256))), is_vb=False)
    end = measurement_bytes(b"", [])
    (tmp_path / "long.dat").write_bytes(twix_bytes(header_bytes(flow_protocol()) + 5000 * line + end))
    tracemalloc.start()
    with open_scan(tmp_path / "long.dat") as scan:
        count = sum(map(len, scan.blocks))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak_bytes < 0.3 * count * len(line)


SMALL_VB = measurement_bytes(header_bytes(flow_protocol()), flow_lines()[:3], is_vb=True)
SMALL_VD = flow_twix(lines=flow_lines()[:3])


@pytest.mark.parametrize("whole", [SMALL_VB, SMALL_VD], ids=["VB", "VD"])
def test_a_file_that_is_cut_anywhere_is_refused(whole):
    end_mark = len(whole.rstrip(b"\0")) - 128
    between_readouts = len(header_bytes(flow_protocol())) + 3 * (128 + 8 * 32)
    for length in [*range(30, end_mark, 211), between_readouts]:
        with pytest.raises(FlowError, match="twix file is cut short"):
            read(whole[:length])


def test_a_wrong_sample_count_does_not_end_the_scan_early():
    damaged = bytearray(SMALL_VD)
    damaged[10240 + len(header_bytes(flow_protocol())) + 48] = 20
    with pytest.raises(FlowError, match="no readout at byte"):
        read(bytes(damaged))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(10240, len(SMALL_VD) - 1), st.binary(min_size=1, max_size=4)), max_size=3))
def test_a_damaged_file_is_read_or_refused(damage):
    data = bytearray(SMALL_VD)
    for place, values in damage:
        data[place : place + len(values)] = values
    with contextlib.suppress(FlowError):
        assert sum(map(len, read(bytes(data)).blocks)) <= 3


def test_what_cannot_be_reconstructed_is_refused():
    with pytest.raises(FlowError, match="only Cartesian"):
        reconstruct(io.BytesIO(flow_twix({"sKSpace.ucTrajectory": 2})), **STATED)
    with pytest.raises(FlowError, match="fieldOfView_mm"):
        reconstruct(io.BytesIO(flow_twix({"sSliceArray.asSlice[0].dThickness": 0})), **STATED)
    scaled = [replace(line, flags=twix.RAWDATACORRECTION) for line in flow_lines()[:3]]
    with pytest.raises(FlowError, match="raw-data correction"):
        read(measurement_bytes(header_bytes(flow_protocol()), scaled, is_vb=True))


def test_a_real_file_agrees_with_the_librarys_array_and_the_protocol(test_data):
    path = test_data / "twix" / "gre.dat"
    measurement = twixtools.read_twix(str(path), verbose=False)[-1]
    kspace = twixtools.map_twix(measurement, verbose=False)["image"][:].squeeze()
    with open_scan(path) as scan:
        np.testing.assert_array_equal(np.concatenate([block.data for block in scan.blocks]), kspace)

    # The library's directions go with a plain inverse FFT. Ours are their opposites, as k-space is mirrored first.
    result, geometry = reconstruct(path), measurement["geometry"][0]
    plain = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, (0, 2)), axes=(0, 2)), (0, 2))
    mirrored = np.roll(np.linalg.norm(plain, axis=1)[::-1, ::-1], 1, (0, 1))[:, 80:240]
    assert np.corrcoef(result.magnitude.ravel(), mirrored.ravel())[0, 1] > 0.995
    axes = result.affine[:3, :3] / result.voxel_mm
    np.testing.assert_allclose(axes, -geometry.prs_to_pcs() @ geometry.rps_to_prs(), atol=1e-5)
    np.testing.assert_allclose(axes[:, 2], geometry.normal, atol=1e-5)
    np.testing.assert_allclose(result.voxel_mm, geometry.voxelsize, rtol=1e-5)
    np.testing.assert_allclose((result.affine @ [80, 80, 0, 1])[:3], geometry.offset, atol=1e-3)
    # The air in the phantom has risen to the front, which a mirrored image would put at the back.
    front, back = result.magnitude[0, 0, :11, 70:90], result.magnitude[0, 0, 139:150, 70:90]
    assert axes[1, 1] > 0.99
    assert front.mean() < 0.2 * back.mean()
