"""Every format, read by another program, gives the same vector at the same place in the patient."""

import json
import shutil
import subprocess
from dataclasses import replace
from html import escape
from xml.etree import ElementTree

import nibabel
import numpy as np
import pydicom
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.transform import Rotation
from support import from_images, with_section
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLStructuredGridReader

from flowinfer.runtime import Geometry, read_result, reconstruct, write_outputs

SHAPE, VOXEL_MM, CENTRE_MM = (5, 12, 9), (2.0, 3.0, 4.5), np.array([25.0, -40, 60])
FRAME_MS, PULSE = 200, np.array([0.4, 1, 0.4])
GRADIENT = np.array([[1.0, 0.4, 0], [-0.5, 0, 0.9], [0.2, -1.1, -1]])
NAME, MODEL = "Müller^Zoë", '<img src=x onerror="document.title=1">&amp;\\$x'
RAS = np.array([-1, -1, 1])


def true_velocity(position_mm, time_ms):
    """LPS cm/s at LPS positions ``(n, 3)``; its S part passes the VENC."""
    return PULSE[round(time_ms / FRAME_MS)] * ((position_mm - CENTRE_MM) @ GRADIENT.T + (20, -35, 85))


@pytest.fixture(scope="module", params=[1, -1], ids=["right-handed", "left-handed"])
def folder(request, tmp_path_factory):
    axes = Rotation.from_euler("xyz", [25, -40, 70], degrees=True).as_matrix() * [[1], [1], [request.param]]
    positions = CENTRE_MM + ((np.indices(SHAPE).reshape(3, -1).T - np.array(SHAPE) // 2)[:, ::-1] * VOXEL_MM) @ axes
    velocity = np.array([true_velocity(positions, FRAME_MS * frame) for frame in range(3)])
    phases = np.pi / 100 * velocity.transpose(2, 0, 1).reshape(3, 3, *SHAPE)
    scan = from_images(
        np.exp(1j * np.concatenate([0 * phases[:1], phases])), Geometry(VOXEL_MM, axes, CENTRE_MM), FRAME_MS
    )
    scan = with_section(
        scan,
        f"<subjectInformation><patientName>{NAME}</patientName><patientID>ID-4711</patientID>"
        "<patientBirthdate>1961-02-03</patientBirthdate></subjectInformation>"
        "<studyInformation><studyInstanceUID>1.2.826.0.1.4711</studyInstanceUID></studyInformation>"
        f"<acquisitionSystemInformation><systemModel>{escape(MODEL)}</systemModel></acquisitionSystemInformation>",
    )
    result = reconstruct(scan, venc=100, directions="RL,AP,FH")
    assert result.wraps.any()
    write_outputs(result, folder := tmp_path_factory.mktemp("formats"), "h5,nifti,report,png,dicom,vtk")
    return folder


def positions_of(affine, shape):
    """For an array of ``shape`` indexed (x, y, z), in C order."""
    return nibabel.affines.apply_affine(affine, np.indices(shape).reshape(3, -1).T)


def test_h5(folder):
    result = read_result(folder / "flow.h5")
    expected = true_velocity(positions_of(result.affine, SHAPE[::-1]), result.times_ms[1])
    np.testing.assert_allclose(result.velocity[:, 1].T.reshape(-1, 3), expected, atol=0.01)


def test_nifti(folder):
    image, sidecar = nibabel.load(folder / "velocity.nii.gz"), json.loads((folder / "velocity.json").read_text())
    assert (image.shape, image.header["intent_code"], sidecar["Units"]) == ((*SHAPE[::-1], 3, 3), 1007, "cm/s")
    np.testing.assert_allclose(image.get_qform(), image.get_sform(), atol=1e-3)
    assert image.header.get_zooms()[3] == pytest.approx(FRAME_MS / 1000)
    for frame, time_ms in enumerate(sidecar["TriggerTime"]):
        vectors = image.get_fdata()[..., frame, :].reshape(-1, 3) @ sidecar["ComponentDirectionsRAS"]
        expected = true_velocity(positions_of(image.affine, SHAPE[::-1]) * RAS, time_ms)
        np.testing.assert_allclose(vectors * RAS, expected, atol=0.01)
    for name in ("magnitude", "pcmra", "mask"):
        np.testing.assert_array_equal(nibabel.load(folder / f"{name}.nii.gz").affine, image.affine)


def test_dicom(folder):
    images = [pydicom.dcmread(path) for path in folder.rglob("*.dcm")]
    assert len({image.SOPInstanceUID for image in images}) == 4 * 3 * SHAPE[0]
    assert len({image.SeriesInstanceUID for image in images}) == 4
    shared = {(str(i.PatientName), i.PatientBirthDate, i.StudyInstanceUID, i.ManufacturerModelName) for i in images}
    assert shared == {(NAME, "19610203", "1.2.826.0.1.4711", MODEL.replace("\\", "/"))}
    for image in (image for image in images if "velocity" in image.SeriesDescription):
        along_row, along_column = np.reshape(image.ImageOrientationPatient, (2, 3))
        row, column = np.indices((image.Rows, image.Columns)).reshape(2, -1, 1)
        positions = np.array(image.ImagePositionPatient) + row * image.PixelSpacing[0] * along_column
        positions = positions + column * image.PixelSpacing[1] * along_row
        expected = (
            true_velocity(positions, image.TriggerTime) @ image.MRVelocityEncodingSequence[0].VelocityEncodingDirection
        )
        np.testing.assert_allclose(pydicom.pixels.apply_rescale(image.pixel_array, image).ravel(), expected, atol=0.05)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
def test_dicom_is_valid(folder):
    for path in folder.rglob("00002.dcm"):
        findings = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
        assert "MRImage" in findings
        assert "Error" not in findings


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="needs dcm2niix")
def test_dicom_through_dcm2niix(folder, tmp_path):
    subprocess.run(["dcm2niix", "-f", "%s", "-o", tmp_path, folder / "flow-dicom"], check=True, capture_output=True)
    for component in range(3):
        (image,) = map(nibabel.load, tmp_path.glob(f"{902 + component}*.nii"))
        for frame in range(3):
            expected = true_velocity(positions_of(image.affine, image.shape[:3]) * RAS, FRAME_MS * frame)
            np.testing.assert_allclose(image.get_fdata()[..., frame].ravel(), expected[:, component], atol=0.06)


def test_vtk(folder):
    entries = ElementTree.parse(folder / "flow.pvd").findall(".//DataSet")
    assert len(entries) == 3
    for entry in entries:
        reader = vtkXMLStructuredGridReader()
        reader.SetFileName(str(folder / entry.get("file")))
        reader.Update()
        grid = reader.GetOutput()
        expected = true_velocity(vtk_to_numpy(grid.GetPoints().GetData()), 1000 * float(entry.get("timestep")))
        np.testing.assert_allclose(vtk_to_numpy(grid.GetPointData().GetVectors()), 10 * expected, atol=0.1)
        corners = vtk_to_numpy(grid.GetCell(0).GetPoints().GetData())
        assert np.linalg.det(corners[[1, 3, 4]] - corners[0]) == pytest.approx(np.prod(VOXEL_MM), rel=1e-3)


def test_only_dicom_holds_patient_details(folder):
    holders = {path.suffix for path in folder.rglob("*.*") if b"ID-4711" in path.read_bytes()}
    assert holders == {".dcm"}


def test_one_direction_gives_no_other_components(result, tmp_path):
    one = replace(
        result, **{name: getattr(result, name)[2:] for name in ("velocity", "directions", "velocity_range_cm_s")}
    )
    write_outputs(one, tmp_path, "nifti,vtk,dicom,report")
    assert nibabel.load(tmp_path / "velocity.nii.gz").shape[4] == 1
    assert json.loads((tmp_path / "velocity.json").read_text())["ComponentDirectionsRAS"] == [[0, 0, 1]]
    assert 'Name="velocity"' not in (tmp_path / "flow-vtk" / "flow_000.vts").read_text()
    assert len(list((tmp_path / "flow-dicom").iterdir())) == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(folder):
    colour = "c => [...c.getContext('2d').getImageData(4, 6, 1, 1).data]"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        page.on("pageerror", events.append)
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.goto((folder / "report.html").as_uri())
        expect(page.locator(".summary")).to_contain_text(MODEL)
        expect(page.get_by_role("alert").last).to_contain_text("background phase was not corrected")
        expect(page.locator("#checks")).to_contain_text("were unwrapped")
        shown = []
        for frame in (1, 2):
            page.locator("#frame").fill(str(frame))
            expect(page.locator("#frame-text")).to_have_text(f"{frame} ({FRAME_MS * frame} ms)")
            shown.append([page.locator("canvas").nth(panel).evaluate(colour) for panel in (2, 3)])
        # Flow to the front is blue and flow to the head red, and both fade after systole.
        (front, head), (later_front, later_head) = shown
        assert front[2] > later_front[2] > later_front[0]
        assert head[0] > later_head[0] > later_head[2]
        page.locator("#slice").fill("1")
        expect(page.locator("#slice-text")).to_have_text("z = 1")
        page.get_by_role("button", name="Play").click()
        page.wait_for_function("document.getElementById('frame').value === '0'")
        assert (page.title(), events) == ("flowinfer report", [(folder / "report.html").as_uri()])
