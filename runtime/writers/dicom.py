"""DICOM: one MR image for each slice and frame of each series, with the header's patient and study."""

import re
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import RE_VALID_UID, ExplicitVRLittleEndian, MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.series import LARGEST_PIXEL, ImageSeries, comments, stored_series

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
    "MagneticFieldStrength": ("acquisitionSystemInformation/systemFieldStrength_T", r"(\d{1,2}(?:\.\d{1,6})?)"),
}
"""Values that do not match stay empty."""
FIRST_SERIES_NUMBER = 901
"""This keeps clear of the scanner's own series in the same study."""
MAX_COMMENT_BYTES = 10240
MAX_UID_LENGTH = 64


def write_dicom(result: Result, folder: Path) -> None:
    shared = _shared(result)
    frames, partitions = result.magnitude.shape[:2]
    for number, series in enumerate(stored_series(result)):
        image = _series_dataset(shared, series, FIRST_SERIES_NUMBER + number)
        place = folder / "flow-dicom" / f"{number + 1}-{series.description.removeprefix('flow ').replace(' ', '-')}"
        place.mkdir(parents=True)
        for index, (partition, frame) in enumerate(np.ndindex(partitions, frames), 1):
            corner_mm = (result.affine @ (0, 0, partition, 1))[:3]
            image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid(None)
            image.InstanceNumber, image.TemporalPositionIdentifier = index, frame + 1
            image.ImagePositionPatient = _decimals(*corner_mm)
            image.SliceLocation = _decimals(corner_mm @ np.cross(*(result.affine[:3, :2] / result.voxel_mm[:2]).T))
            image.TriggerTime = _decimals(round(result.times_ms[frame], 2))
            image.PixelData = series.pixels(frame, partition).tobytes()
            image.save_as(place / f"{index:05}.dcm", enforce_file_format=True)


def _decimals(*values: float) -> list[str]:
    """Return decimal strings. Adding 0 turns a negative zero into a plain one."""
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in values]


def _plain(text: str, most_bytes: int) -> str:
    """Return text that DICOM takes as one value: no control characters, and no backslash, which starts another."""
    return re.sub(r"[\x00-\x1f\x7f]", " ", text).replace("\\", "/").encode()[:most_bytes].decode(errors="ignore")


def _shared(result: Result) -> Dataset:
    def stated(path: str) -> str:
        return result.header.text(path) if result.header else ""

    def uid(path: str) -> str:
        """Return the header's UID. A missing one is made from the measurement, to keep its results together."""
        if len(text := stated(path)) <= MAX_UID_LENGTH and re.fullmatch(RE_VALID_UID, text):
            return text
        measurement = stated("measurementInformation/measurementID")
        known = [path, measurement, *map(stated, ("subjectInformation/patientID", "studyInformation/studyDate"))]
        return generate_uid(entropy_srcs=known) if all(known) else generate_uid(None)

    image = Dataset()
    image.SpecificCharacterSet = "ISO_IR 192"  # UTF-8.
    image.SOPClassUID, image.Modality = MRImageStorage, "MR"
    for keyword, (path, most_bytes) in TEXTS.items():
        setattr(image, keyword, _plain(stated(path), most_bytes))
    for keyword, (path, pattern) in PATTERNS.items():
        found = re.match(pattern, stated(path))
        setattr(image, keyword, "".join(found.groups()) if found else "")
    image.StudyInstanceUID = uid("studyInformation/studyInstanceUID")
    image.FrameOfReferenceUID = uid("measurementInformation/frameOfReferenceUID")
    image.ContentDate, image.ContentTime = datetime.now().strftime("%Y%m%d %H%M%S").split()
    image.SoftwareVersions = f"flowinfer {result.provenance.flowinfer_version}"
    image.ImageComments = _plain("; ".join(comments(result)), MAX_COMMENT_BYTES)
    image.AcquisitionNumber, image.PositionReferenceIndicator, image.Laterality = 1, "", ""

    frames, _, image.Rows, image.Columns = result.magnitude.shape
    image.ScanningSequence = "GR"  # Gradient echo.
    image.ScanOptions = "CG"  # Cardiac gating.
    image.SequenceVariant, image.EchoTrainLength = "NONE", ""
    image.MRAcquisitionType = "2D" if result.acquired and result.acquired.sampling.shape[2] == 1 else "3D"
    image.CardiacNumberOfImages = image.NumberOfTemporalPositions = frames
    beats = result.reading.heartbeats
    image.NominalInterval = round(beats.median_ms if beats else frames * result.frame_ms)
    image.ImageOrientationPatient = _decimals(*(result.affine[:3, :2] / result.voxel_mm[:2]).T.ravel())
    image.PixelSpacing = _decimals(*result.voxel_mm[1::-1])
    image.SliceThickness = _decimals(result.reading.slice_thickness_mm)
    image.SpacingBetweenSlices = _decimals(result.voxel_mm[2])
    image.SamplesPerPixel, image.PhotometricInterpretation, image.PixelRepresentation = 1, "MONOCHROME2", 0
    image.BitsAllocated, image.BitsStored, image.HighBit = 16, 12, 11
    return image


def _series_dataset(shared: Dataset, series: ImageSeries, number: int) -> Dataset:
    image = Dataset()
    image.update(shared)
    image.file_meta = FileMetaDataset()
    image.file_meta.MediaStorageSOPClassUID, image.file_meta.TransferSyntaxUID = MRImageStorage, ExplicitVRLittleEndian
    image.SeriesInstanceUID = generate_uid(None)
    image.SeriesNumber = number
    image.SeriesDescription = series.description
    image.ImageType = ["DERIVED", "PRIMARY", "OTHER" if series.direction is None else "VELOCITY MAP"]
    image.WindowCenter, image.WindowWidth = series.window
    if series.direction is None:
        return image
    image.RescaleIntercept = -series.range_cm_s
    image.RescaleSlope = _decimals(series.slope)
    image.RescaleType = "cm/s"
    image.PhaseContrast = "YES"
    image.MRVelocityEncodingSequence = [encoding := Dataset()]
    encoding.VelocityEncodingDirection = series.direction.tolist()
    encoding.VelocityEncodingMinimumValue, encoding.VelocityEncodingMaximumValue = -series.range_cm_s, series.range_cm_s
    image.RealWorldValueMappingSequence = [mapping := Dataset()]
    mapping.LUTExplanation, mapping.LUTLabel = "velocity", "VELOCITY"
    mapping.add_new("RealWorldValueFirstValueMapped", "US", 0)
    mapping.add_new("RealWorldValueLastValueMapped", "US", LARGEST_PIXEL)
    mapping.RealWorldValueIntercept, mapping.RealWorldValueSlope = -series.range_cm_s, series.slope
    mapping.MeasurementUnitsCodeSequence = [unit := Dataset()]
    unit.CodeValue, unit.CodingSchemeDesignator, unit.CodeMeaning = "cm/s", "UCUM", "cm/s"
    return image
