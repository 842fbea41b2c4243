"""DICOM: one MR image for each slice and frame of each series, with the header's patient and study."""

import warnings
from datetime import datetime, timedelta
from pathlib import Path
from uuid import uuid4

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import PYDICOM_IMPLEMENTATION_UID, ExplicitVRLittleEndian, MRImageStorage
from pydicom.valuerep import format_number_as_ds

from flowinfer.runtime.data.result import ALONG_AXIS_COSINE, Result
from flowinfer.runtime.flow.timing import frame_durations_ms
from flowinfer.runtime.writers.dicom_study import plain, study_dataset
from flowinfer.runtime.writers.dicom_template import FileTemplate
from flowinfer.runtime.writers.identity import id_of
from flowinfer.runtime.writers.patient import NO_PATIENT
from flowinfer.runtime.writers.series import LARGEST_PIXEL, SERIES_PER_RESULT, ImageSeries, comments, stored_series
from flowinfer.runtime.writers.slab_axes import along_slab_axes

FIRST_SERIES_NUMBER = 901
"""This keeps clear of the scanner's own series in the same study."""
MAX_COMMENT_BYTES = 10240
MAX_DESCRIPTION_BYTES = 64
OF_SLICE = ("ImagePositionPatient", "SliceLocation")
OF_FRAME = ("TemporalPositionIdentifier", "TriggerTime", "ImageComments")
OF_IMAGE = ("InstanceNumber", "SOPInstanceUID", "MediaStorageSOPInstanceUID")


def write_dicom(result: Result, folder: Path) -> None:
    _write(result, id_of(result), [], folder / "flow-dicom")


def write_slab_dicom(result: Result, folder: Path) -> None:
    """Write for tools that take each component to run along an axis of upright images, as Siemens stores them."""
    upright, labels = along_slab_axes(result)
    _write(upright, id_of(result), labels, folder / "flow-dicom-slab")


def _write(result: Result, result_id: str, labels: list[str], folder: Path) -> None:
    """Write the series. ``labels`` replace the usual names of the components' directions in ``SequenceName``."""
    labels = labels or [_direction_label(result, number) for number in range(len(result.velocity))]
    if result.header is None:
        warnings.warn(f"{NO_PATIENT}; with_patient takes both from the raw data", stacklevel=1)
        result = result.warned(NO_PATIENT)
    shared, (frames, partitions) = _shared(result, result_id), result.magnitude.shape[:2]
    of_slices = [_slice_texts(result, partition) for partition in range(partitions)]
    of_frames = [_frame_texts(result, frame) for frame in range(frames)]
    for number, (series, label) in enumerate(zip(stored_series(result), ["", *labels], strict=True)):
        template = FileTemplate(_series_dataset(shared, result, series, number, label), OF_SLICE + OF_FRAME + OF_IMAGE)
        place = folder / f"{number + 1}-{series.description.removeprefix('flow ').replace(' ', '-')}"
        place.mkdir(parents=True)
        for partition, of_slice in enumerate(of_slices):
            for frame, pixels in enumerate(series.pixels(partition)):
                index, uid = partition * frames + frame + 1, _new_uid()
                texts = of_slice | of_frames[frame] | dict(zip(OF_IMAGE, (str(index), uid, uid), strict=True))
                (place / f"{index:05}.dcm").write_bytes(template.filled(texts, pixels.tobytes()))


def _new_uid() -> str:
    """Return a UID that is made from a UUID (DICOM PS3.5, B.2)."""
    return f"2.25.{uuid4().int}"


def _decimals(*values: float) -> list[str]:
    """Return decimal strings. Adding 0 turns a negative zero into a plain one."""
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in values]


def _inwards(result: Result) -> np.ndarray:
    """Return the unit vector that points into the screen."""
    return np.cross(*(result.affine[:3, :2] / result.voxel_mm[:2]).T)


def _direction_label(result: Result, component: int) -> str:
    """Name the direction of positive flow as Siemens does: ``fh``, ``ap`` and the like, or ``in`` and ``out``."""
    name, through = result.component_names()[component], result.directions[component] @ _inwards(result)
    if name.startswith("oblique") and abs(through) > ALONG_AXIS_COSINE:
        return "in" if through > 0 else "out"
    return name[-2:].lower()


def _slice_texts(result: Result, partition: int) -> dict[str, str]:
    corner_mm = (result.affine @ (0, 0, partition, 1))[:3]
    texts = ("\\".join(_decimals(*corner_mm)), *_decimals(corner_mm @ _inwards(result)))
    return dict(zip(OF_SLICE, texts, strict=True))


def _frame_texts(result: Result, frame: int) -> dict[str, str]:
    remarks = plain("; ".join(comments(result, frame)), MAX_COMMENT_BYTES)
    texts = (str(frame + 1), *_decimals(round(result.times_ms[frame], 2)), remarks)
    return dict(zip(OF_FRAME, texts, strict=True))


def _acquisition_type(result: Result) -> str:
    """Return ``2D`` or ``3D``. Release 0.1.0 did not record it, and for its magnitude images it may stay unknown."""
    if result.provenance.acquisition_type:
        return result.provenance.acquisition_type
    has_gaps = not np.isclose(result.reading.slice_thickness_mm, result.voxel_mm[2], rtol=1e-3)
    if result.magnitude.shape[1] == 1 or has_gaps or any(each.z is not None for each in result.corrections):
        return "2D"
    return "3D" if result.corrections else ""


def _acquisition_time(result: Result) -> str:
    """Return the time of day if it is known: only Siemens' stamps are sure to count from midnight."""
    if not (result.acquired and result.header and result.header.is_siemens):
        return ""
    stamp = int(result.acquired.frame_heads["acquisition_time_stamp"].min())
    moment = datetime.min + timedelta(milliseconds=stamp * result.reading.tick_ms)
    return moment.strftime("%H%M%S.%f") if stamp else ""


def _shared(result: Result, result_id: str) -> Dataset:
    image = study_dataset(result, result_id)
    image.SpecificCharacterSet = "ISO_IR 192"  # UTF-8.
    image.SOPClassUID, image.Modality = MRImageStorage, "MR"
    image.ContentDate, image.ContentTime = datetime.now().strftime("%Y%m%d %H%M%S").split()
    image.SoftwareVersions = f"flowinfer {result.provenance.flowinfer_version}"
    scan_id = result.provenance.scan_id
    image.DerivationDescription = f"flowinfer {result_id}" + (f" from the scan {scan_id}" if scan_id else "")
    image.AcquisitionTime = _acquisition_time(result)
    image.AcquisitionNumber, image.PositionReferenceIndicator, image.Laterality = 1, "", ""

    frames, _, image.Rows, image.Columns = result.magnitude.shape
    image.ScanningSequence = "GR"  # Gradient echo.
    image.ScanOptions = "CG"  # Cardiac gating.
    image.SequenceVariant, image.EchoTrainLength = "NONE", ""
    image.MRAcquisitionType = _acquisition_type(result)
    image.CardiacNumberOfImages = image.NumberOfTemporalPositions = frames
    beats = result.reading.heartbeats
    cycle_ms = beats.median_ms if beats else frame_durations_ms(result.times_ms).sum()
    if np.isfinite(cycle_ms):  # Flow tools take volumes from this, so it must be a heartbeat's.
        image.NominalInterval = round(cycle_ms)
    image.ImageOrientationPatient = _decimals(*(result.affine[:3, :2] / result.voxel_mm[:2]).T.ravel())
    image.PixelSpacing = _decimals(*result.voxel_mm[1::-1])
    image.SliceThickness = _decimals(result.reading.slice_thickness_mm)
    image.SpacingBetweenSlices = _decimals(result.voxel_mm[2])
    image.SamplesPerPixel, image.PhotometricInterpretation, image.PixelRepresentation = 1, "MONOCHROME2", 0
    image.BitsAllocated, image.BitsStored, image.HighBit = 16, 12, 11
    return image


def _series_dataset(shared: Dataset, result: Result, series: ImageSeries, number: int, label: str) -> Dataset:
    image = Dataset()
    image.update(shared)
    image.file_meta = meta = FileMetaDataset()
    meta.FileMetaInformationVersion, meta.ImplementationClassUID = b"\0\1", PYDICOM_IMPLEMENTATION_UID
    meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID = MRImageStorage, ExplicitVRLittleEndian
    image.SeriesInstanceUID = _new_uid()
    # The several results of one scan share a study, so their series need numbers and names of their own.
    earlier_results = (result.provenance.series_number or 0) if result.series_name else 0
    image.SeriesNumber = FIRST_SERIES_NUMBER + SERIES_PER_RESULT * earlier_results + number
    image.SeriesDescription = plain(f"{series.description} {result.series_name}".strip(), MAX_DESCRIPTION_BYTES)
    # Converters take the third value for M or P, and flow tools read the range and direction from the sequence's name.
    image.ImageType = ["DERIVED", "PRIMARY", *(["M"] if series.direction is None else ["P", "VELOCITY"])]
    sequence = "fl2d1" if shared.MRAcquisitionType == "2D" else "fl3d1"
    image.SequenceName = sequence if series.direction is None else f"{sequence}_v{series.range_cm_s}{label}"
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
