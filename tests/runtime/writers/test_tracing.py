"""A result can be traced to its scan, and its DICOM lands with the right patient and study."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
from support import as_stream, assert_refused, edited, run, simulate, with_section

from flowinfer.runtime import FlowError, read_result, reconstruct, reconstruct_all, with_patient, write_outputs
from flowinfer.runtime.cli import convert, infer

RELEASED = Path(__file__).parents[2] / "released"
PATIENT = "<subjectInformation><patientName>Doe^Jane</patientName><patientID>4711</patientID></subjectInformation>"
SIEMENS = (
    "<measurementInformation><measurementID>1_2_{}_{}</measurementID><frameOfReferenceUID>2.25.1</frameOfReferenceUID>"
    "</measurementInformation><acquisitionSystemInformation><systemVendor>SIEMENS</systemVendor>"
    "</acquisitionSystemInformation>"
)


def slice_scan(seed=0):
    return simulate(matrix=(8, 12, 1), frames=2, coils=2, pattern="full", rate=1, seed=seed)[0]


def stated(folder, *keywords):
    images = map(pydicom.dcmread, folder.rglob("*.dcm"))
    return {tuple(str(image[keyword].value) for keyword in keywords) for image in images}


def repeated(scan):
    def twice(head, data):
        head = np.tile(head, 2)
        head["idx"]["repetition"][len(data) :] = 1
        return head, np.tile(data, (2, 1, 1))

    return edited(scan, twice)


def test_the_source_is_recorded_without_its_name(tmp_path):
    raw = tmp_path / "Doe_Jane.mrd"
    raw.write_bytes(as_stream(with_section(scan := slice_scan(), PATIENT)))
    run(infer.main, raw, "-o", tmp_path / "out", "--format", "h5,nifti,report,mrd,vtk,nrrd")
    source = read_result(tmp_path / "out" / "flow.h5").provenance.source
    assert (source.kind, source.file_bytes) == ("file", raw.stat().st_size)
    assert source.file_sha256 == hashlib.sha256(raw.read_bytes()).hexdigest()
    assert source.samples_sha256 == reconstruct(scan).provenance.source.samples_sha256
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"Jane" in path.read_bytes()]
    kept = raw.rename(tmp_path / "20270102-165549-72b229.mrd")
    assert reconstruct(kept).provenance.scan_id == kept.stem


def test_dicom_of_a_stored_result_says_what_it_lacks_or_takes_the_right_patient(tmp_path):
    for seed in (0, 1):
        (tmp_path / f"{seed}.mrd").write_bytes(as_stream(with_section(slice_scan(seed), PATIENT)))
    run(infer.main, tmp_path / "0.mrd", "-o", tmp_path / "fresh", "--format", "h5,dicom")
    arguments = (tmp_path / "fresh" / "flow.h5", "--format", "dicom", "-o")
    keywords = ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "MRAcquisitionType")

    bare = run(convert.main, *arguments, tmp_path / "bare")
    assert (bare.exit_code, "no patient" in bare.stderr, "--patient-from" in bare.stderr) == (0, True, True)
    assert stated(tmp_path / "bare", "PatientID", "MRAcquisitionType") == {("", "2D")}
    assert all("no patient" in text for (text,) in stated(tmp_path / "bare", "ImageComments"))
    assert stated(tmp_path / "bare", "StudyInstanceUID") != stated(tmp_path / "fresh", "StudyInstanceUID")

    assert_refused(run(convert.main, *arguments, tmp_path / "named", "--patient-from", tmp_path / "1.mrd"), "not that")
    assert run(convert.main, *arguments, tmp_path / "named", "--patient-from", tmp_path / "0.mrd").stderr == ""
    assert stated(tmp_path / "named", *keywords) == stated(tmp_path / "fresh", *keywords)


@pytest.mark.parametrize(("name", "expected"), [("volume", "3D"), ("stack", "2D")])
def test_a_released_result_is_called_2d_or_3d_rightly(name, expected, tmp_path):
    with pytest.warns(UserWarning, match="with_patient"):
        write_outputs(read_result(RELEASED / f"flow-{name}.h5"), tmp_path, "dicom")
    assert stated(tmp_path, "MRAcquisitionType") == {(expected,)}


def test_a_result_that_records_no_source_is_matched_by_its_geometry():
    def moved(head, _):
        head["position"] += 1

    result = reconstruct(scan := with_section(slice_scan(), PATIENT))
    released = replace(result, header=None, provenance=result.provenance.changed(source=None))
    named = with_patient(released, scan)
    assert named.header.text("subjectInformation/patientID") == "4711"
    assert "only by its geometry" in named.remarks.notes[-1]
    with pytest.raises(FlowError, match="not that of this result"):
        with_patient(released, edited(scan, moved))


@pytest.mark.parametrize("section", ["", SIEMENS.format(3, 4)], ids=["bare header", "Siemens"])
def test_all_results_of_a_scan_share_a_study(section, tmp_path):
    results = reconstruct_all(repeated(with_section(slice_scan(), section)), repetition_mode="separate")
    write_outputs(results, tmp_path, "dicom")
    assert len(stated(tmp_path, "StudyInstanceUID", "FrameOfReferenceUID")) == 1
    for keyword in ("SeriesInstanceUID", "SeriesNumber", "SeriesDescription"):
        assert len(stated(tmp_path, keyword)) == 8


@pytest.mark.parametrize(
    ("sections", "studies"),
    [
        (("", ""), 2),
        ((SIEMENS.format(3, 4), SIEMENS.format(3, 5)), 1),
        ((SIEMENS.format(3, 4), SIEMENS.format(6, 4)), 2),
    ],
    ids=["equal headers", "one session", "two sessions"],
)
def test_two_scans_share_a_study_only_within_a_session(sections, studies, tmp_path):
    for seed, section in enumerate(sections):
        write_outputs(reconstruct(with_section(slice_scan(seed), section)), tmp_path / str(seed), "dicom")
    assert len(stated(tmp_path, "StudyInstanceUID")) == studies


def test_dicom_states_the_time_of_a_siemens_scan(tmp_path):
    def at_half_past_two(head, _):
        head["acquisition_time_stamp"] += 14 * 1_440_000 + 720_000  # An hour has 1,440,000 ticks of 2.5 ms.

    scan = with_section(edited(slice_scan(), at_half_past_two), SIEMENS.format(3, 4))
    write_outputs(reconstruct(scan), tmp_path, "dicom")
    assert {time[:4] for (time,) in stated(tmp_path, "AcquisitionTime")} == {"1430"}


@pytest.mark.parametrize(("times_ms", "cycle_ms"), [((100, 500), 800), ((0, 0), None), ((0, 9000), None)])
def test_dicom_states_only_a_cycle_that_a_heart_can_have(times_ms, cycle_ms, tmp_path):
    write_outputs(replace(reconstruct(slice_scan()), times_ms=np.array(times_ms, float)), tmp_path, "dicom")
    assert {pydicom.dcmread(path).get("NominalInterval") for path in tmp_path.rglob("*.dcm")} == {cycle_ms}
