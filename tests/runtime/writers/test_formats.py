"""Every format, read by another program, gives the same vector at the same place in the patient."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
from linear_flow import FRAME_MS, MODEL, NAME, SHAPE, VOXEL_MM, linear_flow, true_velocity
from scipy.spatial.transform import Rotation
from support import decode
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLStructuredGridReader

from flowinfer.runtime import FlowError, read_result, reconstruct, write_outputs

MARKED_FORMATS = "h5,nifti,dicom,vtk,mrd,nrrd"
RAS = np.array([-1, -1, 1])


def positions_of(affine, shape):
    """For an array of ``shape`` indexed (x, y, z), in C order."""
    return nibabel.affines.apply_affine(affine, np.indices(shape).reshape(3, -1).T)


def test_h5(folder):
    result = read_result(folder / "flow.h5")
    expected = true_velocity(positions_of(result.affine, SHAPE[::-1]), result.times_ms[1])
    np.testing.assert_allclose(result.velocity[:, 1].T.reshape(-1, 3), expected, atol=0.01)


def test_nifti(folder):
    image, sidecar = nibabel.load(folder / "velocity.nii.gz"), json.loads((folder / "velocity.json").read_text())
    assert (image.shape, image.header["intent_code"], sidecar["Units"]) == ((*SHAPE[::-1], 3, 3), 1006, "cm/s")
    np.testing.assert_allclose(image.get_qform(), image.get_sform(), atol=1e-3)
    assert image.header.get_zooms()[3] == pytest.approx(FRAME_MS / 1000)
    for frame, time_ms in enumerate(sidecar["TriggerTime"]):
        vectors = image.get_fdata()[..., frame, :].reshape(-1, 3) @ sidecar["ComponentDirectionsRAS"]
        expected = true_velocity(positions_of(image.affine, SHAPE[::-1]) * RAS, time_ms)
        np.testing.assert_allclose(vectors * RAS, expected, atol=0.01)
    for name in ("magnitude", "pcmra", "mask"):
        np.testing.assert_array_equal(nibabel.load(folder / f"{name}.nii.gz").affine, image.affine)


def test_itk_reads_nifti_vectors_in_the_frame_of_its_grid(folder):
    image = SimpleITK.ReadImage(folder / "velocity.nii.gz")
    for index in np.ndindex(image.GetSize()):
        *position_mm, time_s = image.TransformIndexToPhysicalPoint(index)
        np.testing.assert_allclose(image[index], true_velocity(np.array(position_mm), 1000 * time_s), atol=0.01)


def test_nrrd(folder):
    values, header = nrrd.read(str(folder / "velocity.seq.nrrd"))
    assert (header["space"], header["kinds"]) == ("left-posterior-superior", ["vector", *["domain"] * 3, "list"])
    positions = np.indices(SHAPE[::-1]).reshape(3, -1).T @ header["space directions"][1:4] + header["space origin"]
    times_ms = list(map(float, header["axis 3 index values"].split()))
    assert times_ms == [0, FRAME_MS, 2 * FRAME_MS]
    for frame, time_ms in enumerate(times_ms):
        vectors = values[..., frame].reshape(3, -1).T @ header["measurement frame"]
        np.testing.assert_allclose(vectors, 10 * true_velocity(positions, time_ms), atol=0.1)
    magnitude, its_header = nrrd.read(str(folder / "magnitude.seq.nrrd"))
    np.testing.assert_array_equal(magnitude.T, read_result(folder / "flow.h5").magnitude)
    np.testing.assert_array_equal(its_header["space directions"], header["space directions"][1:])


def positions_in(image):
    along_row, along_column = np.reshape(image.ImageOrientationPatient, (2, 3))
    row, column = np.indices((image.Rows, image.Columns)).reshape(2, -1, 1)
    positions = np.array(image.ImagePositionPatient) + row * image.PixelSpacing[0] * along_column
    return positions + column * image.PixelSpacing[1] * along_row


def by_sequence_name(image):
    """The label and velocity, as tools find them that know only the habits of Siemens."""
    venc, label = re.fullmatch(r"fl3d1_v(\d+)([a-z]+)", image.SequenceName).groups()
    return label, (image.pixel_array.ravel() - 2048.0) / 2048 * int(venc)


def test_the_sequence_name_gives_range_and_direction(folder):
    labels = set()
    for image in map(pydicom.dcmread, folder.glob("flow-dicom/*velocity*/*.dcm")):
        label, velocity = by_sequence_name(image)
        expected = true_velocity(positions_in(image), image.TriggerTime)[:, ["rl", "ap", "fh"].index(label)]
        np.testing.assert_allclose(velocity, expected, atol=0.05)
        labels.add((label, image.ImageType[2]))
    assert labels == {("rl", "P"), ("ap", "P"), ("fh", "P")}


@pytest.mark.parametrize("seed", range(12))
def test_slab_dicom_is_upright_with_components_along_its_own_axes(seed, tmp_path):
    axes = Rotation.random(random_state=seed).as_matrix() * [[1], [1], [(-1) ** seed]]
    write_outputs(reconstruct(linear_flow(axes), venc=100, directions="RL,AP,FH"), tmp_path, "dicom-slab")
    for place in tmp_path.glob("flow-dicom-slab/*velocity*"):
        images = [pydicom.dcmread(path) for path in sorted(place.iterdir())]
        right, down = np.reshape(images[0].ImageOrientationPatient, (2, 3))
        inwards = np.cross(right, down)
        assert np.subtract(images[-1].ImagePositionPatient, images[0].ImagePositionPatient) @ inwards > 0
        is_transverse = np.abs(inwards).argmax() == 2
        assert down[1] > 0 if is_transverse else down[2] < 0
        named = {"in": inwards, "rl": right, "ap": down} if is_transverse else {"in": inwards, "fh": -down}
        for image in images:
            label, velocity = by_sequence_name(image)
            assert label in (named if is_transverse else [*named, "rl" if abs(inwards[1]) > abs(inwards[0]) else "ap"])
            expected = true_velocity(positions_in(image), image.TriggerTime) @ named.get(label, right)
            np.testing.assert_allclose(velocity, expected, atol=0.06)


def test_dicom(folder):
    images = [pydicom.dcmread(path) for path in folder.rglob("*.dcm")]
    assert len({image.SOPInstanceUID for image in images}) == 4 * 3 * SHAPE[0]
    assert len({image.SeriesInstanceUID for image in images}) == 4
    shared = {(str(i.PatientName), i.PatientBirthDate, i.StudyInstanceUID, i.ManufacturerModelName) for i in images}
    assert shared == {(NAME, "19610203", "1.2.826.0.1.4711", MODEL.replace("\\", "/"))}
    for image in (image for image in images if "velocity" in image.SeriesDescription):
        direction = image.MRVelocityEncodingSequence[0].VelocityEncodingDirection
        expected = true_velocity(positions_in(image), image.TriggerTime) @ direction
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
    write_outputs(one, tmp_path, "nifti,vtk,dicom,dicom-slab,report,nrrd")
    names = {pydicom.dcmread(path).SequenceName[-2:] for path in tmp_path.glob("flow-dicom*/*velocity*/00001.dcm")}
    assert names == {"fh"}
    assert nrrd.read_header(str(tmp_path / "velocity.seq.nrrd"))["VelocityDirectionLPS"] == "0 0 1"
    assert nibabel.load(tmp_path / "velocity.nii.gz").shape[4] == 1
    assert json.loads((tmp_path / "velocity.json").read_text())["ComponentDirectionsRAS"] == [[0, 0, 1]]
    assert 'Name="velocity"' not in (tmp_path / "flow-vtk" / "flow_000.vts").read_text()
    assert len(list((tmp_path / "flow-dicom").iterdir())) == 2


def test_an_inferred_frame_is_marked_in_every_format(result, tmp_path):
    write_outputs(replace(result, reading=result.reading.changed(inferred_frames=(2,))), tmp_path, MARKED_FORMATS)
    assert read_result(tmp_path / "flow.h5").reading.inferred_frames == (2,)
    assert json.loads((tmp_path / "velocity.json").read_text())["InferredFrames"] == [2]
    for name in ("magnitude", "velocity"):
        image = nibabel.load(tmp_path / f"{name}.nii.gz")
        assert json.loads(image.header.extensions[0].get_content()) == {"InferredFrames": [2]}
        np.testing.assert_array_equal(np.abs(image.get_fdata().T), np.abs(getattr(result, name)))
        assert nrrd.read_header(str(tmp_path / f"{name}.seq.nrrd"))["InferredFrames"] == "2"
    expected = {(frame, frame == 2) for frame in range(6)}
    files = map(pydicom.dcmread, tmp_path.rglob("*.dcm"))
    assert {(each.TemporalPositionIdentifier - 1, "INFERRED" in each.ImageComments) for each in files} == expected
    images = decode((tmp_path / "flow.mrd").read_bytes())
    assert {(image.phase, "INFERRED" in str(image.meta["ImageComments"])) for image in images} == expected
    for frame, is_inferred in expected:
        reader = vtkXMLStructuredGridReader()
        reader.SetFileName(str(tmp_path / "flow-vtk" / f"flow_{frame:03}.vts"))
        reader.Update()
        assert reader.GetOutput().GetFieldData().GetArray("inferred_frame").GetValue(0) == is_inferred


def test_the_standard_error_goes_into_nifti_without_signs(result, tmp_path):
    error = np.random.default_rng(0).random(result.velocity.shape, np.float32)
    write_outputs(replace(result, velocity_error_cm_s=error), tmp_path, "nifti")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "velocity-error.nii.gz").get_fdata().T, error)
    through_itk = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "velocity-error.nii.gz"))
    np.testing.assert_array_equal(np.moveaxis(through_itk, -1, 0), error)


def test_mrd_descriptions_and_types_survive_what_converters_do_with_them(result, tmp_path):
    write_outputs(replace(result, reading=result.reading.changed(tick_ms=1)), tmp_path, "mrd")
    images = decode((tmp_path / "flow.mrd").read_bytes())
    names = {image.meta["SeriesDescription"] + image.meta.get("SeriesDescriptionAdditional", "") for image in images}
    assert names == {"flow magnitude", "flow velocity RL", "flow velocity AP", "flow velocity FH"}
    assert not any("ImageType" in image.meta for image in images)
    assert max(len(image.meta.get("RescaleSlope", "")) for image in images) <= 16
    assert {image.physiology_time_stamp[0] for image in images} == set(result.times_ms.round())


@pytest.mark.parametrize("name", ["dicom", "mrd"])
def test_nan_does_not_become_a_velocity(name, result, tmp_path):
    masked = replace(result, velocity=np.where(result.velocity > 0, result.velocity, np.nan))
    with pytest.raises(FlowError, match="NaN"):
        write_outputs(masked, tmp_path, name)
