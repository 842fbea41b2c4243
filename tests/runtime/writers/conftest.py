from html import escape

import pytest
from linear_flow import MODEL, NAME, linear_flow
from scipy.spatial.transform import Rotation
from support import with_section

from flowinfer.runtime import reconstruct, write_outputs


@pytest.fixture(scope="module", params=[1, -1], ids=["right-handed", "left-handed"])
def folder(request, tmp_path_factory):
    axes = Rotation.from_euler("xyz", [25, -40, 70], degrees=True).as_matrix() * [[1], [1], [request.param]]
    scan = with_section(
        linear_flow(axes),
        f"<subjectInformation><patientName>{NAME}</patientName><patientID>ID-4711</patientID>"
        "<patientBirthdate>1961-02-03</patientBirthdate></subjectInformation>"
        "<studyInformation><studyInstanceUID>1.2.826.0.1.4711</studyInstanceUID></studyInformation>"
        f"<acquisitionSystemInformation><systemModel>{escape(MODEL)}</systemModel></acquisitionSystemInformation>",
    )
    result = reconstruct(scan, venc=100, directions="RL,AP,FH")
    assert result.wraps.any()
    write_outputs(result, folder := tmp_path_factory.mktemp("formats"), "h5,nifti,report,png,dicom,vtk,nrrd")
    return folder
