"""A result as MRD images: 2D slices of 12 bits, in one series for magnitude and one for each velocity component."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import ismrmrd
import numpy as np
from ismrmrd.hdf5 import image_header_dtype

from flowinfer.runtime.mrd_messages import CLOSE, Kind, Message
from flowinfer.runtime.readouts import TICK_MS
from flowinfer.runtime.result import Result

LARGEST_PIXEL = 4095
ZERO_PIXEL = 2048
FROM_READOUT = ("measurement_uid", "patient_table_position", "acquisition_time_stamp")


def image_messages(result: Result) -> Iterator[Message]:
    comments = ["Research use only", *result.attributes["notes"], *result.attributes["warnings"]]
    peak = float(result.magnitude.max()) or 1.0
    white = max(1, round(float(np.percentile(result.magnitude[0], 99.5)) / peak * LARGEST_PIXEL))
    meta = _meta("flow magnitude", "M", comments, DataRole="Image", WindowCenter=white // 2, WindowWidth=white)
    yield from _series(result, 1, result.magnitude, peak / LARGEST_PIXEL, 0, ismrmrd.IMTYPE_MAGNITUDE, meta)

    components = zip(
        result.velocity, result.component_names(), result.directions, result.velocity_range_cm_s, strict=True
    )
    for series, (velocity, name, direction, encoded_cm_s) in enumerate(components, 2):
        # The stored range widens to hold the fastest voxel, which on the positive side has one step less.
        fastest_cm_s = max(-float(velocity.min()), float(velocity.max()) * ZERO_PIXEL / (LARGEST_PIXEL - ZERO_PIXEL))
        range_cm_s = math.ceil(max(fastest_cm_s, round(encoded_cm_s, 3)))
        meta = _meta(
            f"flow velocity {name}",
            "P",
            comments,
            DataRole="Quantitative",
            RescaleSlope=range_cm_s / ZERO_PIXEL,
            RescaleIntercept=-range_cm_s,
            WindowCenter=0,
            WindowWidth=2 * range_cm_s,
            FlowVelocity=range_cm_s,
            VelocityUnits="cm/s",
            VelocityDirectionLPS=[str(part) for part in direction.tolist()],
        )
        if len(name) == 2:
            meta["FlowDirDisplay"] = f"FLOW_DIR_{name[0]}_TO_{name[1]}"
        yield from _series(result, series, velocity, range_cm_s / ZERO_PIXEL, ZERO_PIXEL, ismrmrd.IMTYPE_PHASE, meta)


def _meta(description: str, dicom_type: str, comments: list[str], **entries: object) -> ismrmrd.Meta:
    suffix = description.replace(" ", "_").upper()
    return ismrmrd.Meta(
        entries,
        SeriesDescription=description,
        # The standard, the scanner and Gadgetron each have a name of their own for the suffix.
        SeriesDescriptionAdditional=suffix,
        SequenceDescriptionAdditional=suffix,
        GADGETRON_SeqDescription=suffix,
        ImageType=["DERIVED", "PRIMARY", dicom_type],
        ImageComments=comments,
        Keep_image_geometry=1,
    )


def _series(
    result: Result, series: int, values: np.ndarray, slope: float, zero: int, image_type: int, meta: ismrmrd.Meta
) -> Iterator[Message]:
    """``values (T, Z, Y, X)`` stored as ``zero + values / slope``, slice by slice."""
    frames, partitions, lines, readout = values.shape
    voxel_mm = np.linalg.norm(result.affine[:3, :3], axis=0)
    axes = (result.affine[:3, :3] / voxel_mm).T
    meta["ImageRowDir"], meta["ImageColumnDir"] = ([str(part) for part in axis] for axis in axes[:2].tolist())
    attributes = meta.serialize().encode()

    head = np.zeros((), image_header_dtype)
    head["version"] = head["channels"] = 1
    head["data_type"], head["image_type"] = ismrmrd.DATATYPE_USHORT, image_type
    head["image_series_index"], head["set"] = series, series - 1
    head["matrix_size"] = (readout, lines, 1)
    head["field_of_view"] = voxel_mm * head["matrix_size"]
    head["read_dir"], head["phase_dir"], head["slice_dir"] = axes
    head["attribute_string_len"] = len(attributes)
    for index, (partition, frame) in enumerate(np.ndindex(partitions, frames), 1):
        if result.frame_heads is not None:
            for name in FROM_READOUT:
                head[name] = result.frame_heads[name][frame]
        head["slice"], head["phase"], head["image_index"] = partition, frame, index
        head["position"] = (result.affine @ (readout // 2, lines // 2, partition, 1))[:3]
        head["physiology_time_stamp"][0] = round(result.times_ms[frame] / TICK_MS)
        pixels = np.rint(values[frame, partition].astype(np.float64) / slope + zero).astype("<u2")
        yield Message(Kind.IMAGE, head.tobytes() + struct.pack("<Q", len(attributes)) + attributes + pixels.tobytes())


def write_mrd_images(result: Result, path: Path) -> None:
    """An MRD stream of the images that a server would send."""
    with path.open("wb") as file:
        file.writelines(map(bytes, image_messages(result)))
        file.write(bytes(CLOSE))
