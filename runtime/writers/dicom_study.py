"""The patient, study and scanner of a DICOM image, from the scan's header."""

import re

from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.uid import RE_VALID_UID, generate_uid

from flowinfer.runtime.data.result import Result

TEXTS = {
    "PatientName": ("subjectInformation/patientName", 64),
    "PatientID": ("subjectInformation/patientID", 64),
    "StudyID": ("studyInformation/studyID", 16),
    "AccessionNumber": ("studyInformation/accessionNumber", 16),
    "ReferringPhysicianName": ("studyInformation/referringPhysicianName", 64),
    "StudyDescription": ("studyInformation/studyDescription", 64),
    "ProtocolName": ("measurementInformation/protocolName", 64),
    "Manufacturer": ("acquisitionSystemInformation/systemVendor", 64),
    "ManufacturerModelName": ("acquisitionSystemInformation/systemModel", 64),
    "InstitutionName": ("acquisitionSystemInformation/institutionName", 64),
}
"""Each text has its place in the header, and the most bytes that DICOM allows it."""
PATTERNS = {
    "PatientBirthDate": ("subjectInformation/patientBirthdate", r"(\d{4})-?(\d\d)-?(\d\d)"),
    "PatientSex": ("subjectInformation/patientGender", r"([MFO])"),
    "StudyDate": ("studyInformation/studyDate", r"(\d{4})-?(\d\d)-?(\d\d)"),
    "StudyTime": ("studyInformation/studyTime", r"(\d\d):?(\d\d):?(\d\d)"),
    "PatientPosition": ("measurementInformation/patientPosition", r"([HF]F(?:S|P|DL|DR))"),
    "RepetitionTime": ("sequenceParameters/TR", r"(\d{1,6}(?:\.\d{1,6})?)"),
    "EchoTime": ("sequenceParameters/TE", r"(\d{1,6}(?:\.\d{1,6})?)"),
    "FlipAngle": ("sequenceParameters/flipAngle_deg", r"(\d{1,3}(?:\.\d{1,6})?)"),
    "MagneticFieldStrength": ("acquisitionSystemInformation/systemFieldStrength_T", r"(\d{1,2}(?:\.\d{1,6})?)"),
}
"""Values that do not match stay empty."""
MAX_UID_LENGTH = 64
FRAME_OF_REFERENCE = "measurementInformation/frameOfReferenceUID"


def study_dataset(result: Result, result_id: str) -> Dataset:
    """Return the elements that all images of a scan share. Without a header, those of the patient stay empty."""
    image = Dataset()
    texts = {keyword: plain(_stated(result, path), most_bytes) for keyword, (path, most_bytes) in TEXTS.items()}
    for keyword, (path, pattern) in PATTERNS.items():
        found = re.match(pattern, _stated(result, path), re.ASCII)
        texts[keyword] = "".join(found.groups()) if found else ""
    for keyword, text in texts.items():
        # pydicom's warnings quote the value, which would put the patient's details into a log.
        image.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=IGNORE))
    study = [*_study_facts(result, result_id), texts["PatientID"], texts["PatientName"]]
    for keyword, path in (
        ("StudyInstanceUID", "studyInformation/studyInstanceUID"),
        ("FrameOfReferenceUID", FRAME_OF_REFERENCE),
    ):
        text = _stated(result, path)
        is_valid = len(text) <= MAX_UID_LENGTH and re.fullmatch(RE_VALID_UID, text)
        setattr(image, keyword, text if is_valid else generate_uid(entropy_srcs=[repr([path, *study])]))
    return image


def plain(text: str, most_bytes: int) -> str:
    """Return text that DICOM takes as one value: no control characters, and no backslash, which starts another."""
    return re.sub(r"[\x00-\x1f\x7f]", " ", text).replace("\\", "/").encode()[:most_bytes].decode(errors="ignore")


def _stated(result: Result, path: str) -> str:
    return result.header.text(path) if result.header else ""


def _study_facts(result: Result, result_id: str) -> list[str]:
    """Return what the results of one study have in common and no other has, to make a missing UID from."""
    # A Siemens measurement's id is that of its scanner and study, followed by its own number.
    session = _stated(result, "measurementInformation/measurementID").rpartition("_")[0]
    frame_of_reference = _stated(result, FRAME_OF_REFERENCE)
    if result.header and result.header.is_siemens and session and frame_of_reference:
        return [session, frame_of_reference, _stated(result, "studyInformation/studyDate")]
    source = result.provenance.source
    return [source.samples_sha256 if source else result_id]
