"""A result as MRD images."""

import struct
from collections.abc import Iterator
from pathlib import Path

import ismrmrd
import numpy as np
from ismrmrd.hdf5 import image_header_dtype

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.readers.mrd_messages import CLOSE, Kind, Message
from flowinfer.runtime.writers.identity import id_of
from flowinfer.runtime.writers.series import SERIES_PER_RESULT, ImageSeries, comments, stored_series

FROM_READOUT = ("measurement_uid", "patient_table_position", "acquisition_time_stamp")


def image_messages(result: Result, number: int = 0) -> Iterator[Message]:
    """Yield one message for each image. ``number`` counts the results of one scan, whose series must stay apart."""
    frames, partitions, lines, readout = result.magnitude.shape
    axes = (result.affine[:3, :3] / result.voxel_mm).T
    head = np.zeros((), image_header_dtype)
    head["version"] = head["channels"] = 1
    head["data_type"] = ismrmrd.DATATYPE_USHORT
    head["matrix_size"] = (readout, lines, 1)
    head["field_of_view"] = (*result.voxel_mm[:2] * (readout, lines), result.reading.slice_thickness_mm)
    head["read_dir"], head["phase_dir"], head["slice_dir"] = axes
    head["repetition"] = result.reading.series.get("repetition", 0)
    identity = {"FlowinferResult": id_of(result)}
    if result.provenance.scan_id:
        identity["FlowinferScan"] = result.provenance.scan_id
    for component, series in enumerate(stored_series(result)):
        meta = ismrmrd.Meta(**identity, **_meta(series, axes))
        texts = [ismrmrd.Meta(meta, ImageComments=comments(result, frame)).serialize() for frame in range(frames)]
        head["image_type"] = ismrmrd.IMTYPE_PHASE if component else ismrmrd.IMTYPE_MAGNITUDE
        head["image_series_index"], head["set"] = SERIES_PER_RESULT * number + component + 1, component
        for index, (partition, frame) in enumerate(np.ndindex(partitions, frames), 1):
            if frame == 0:
                pixels = series.pixels(partition)
            attributes = texts[frame].encode()
            head["attribute_string_len"] = len(attributes)
            if result.acquired:
                for name in FROM_READOUT:
                    head[name] = result.acquired.frame_heads[name][frame]
            head["slice"], head["phase"], head["image_index"] = partition, frame, index
            head["position"] = (result.affine @ (readout // 2, lines // 2, partition, 1))[:3]
            head["physiology_time_stamp"][0] = round(result.times_ms[frame] / result.reading.tick_ms)
            start = head.tobytes() + struct.pack("<Q", len(attributes))
            yield Message(Kind.IMAGE, start + attributes + pixels[frame].tobytes())


def _meta(series: ImageSeries, axes: np.ndarray) -> ismrmrd.Meta:
    """State no ``ImageType``: scanners append it to DICOM's three values, and converters put it in their place."""

    def texts(vector: np.ndarray) -> list[str]:
        return [str(part) for part in vector.tolist()]

    suffix = series.description.replace(" ", "_").upper()
    meta = ismrmrd.Meta(
        DataRole="Image" if series.direction is None else "Quantitative",
        WindowCenter=series.window[0],
        WindowWidth=series.window[1],
        SeriesDescription=series.description,
        # Siemens and Gadgetron add these to the protocol's name. The standard's own suffix would double the above.
        SequenceDescriptionAdditional=suffix,
        GADGETRON_SeqDescription=suffix,
        ImageRowDir=texts(axes[0]),
        ImageColumnDir=texts(axes[1]),
        Keep_image_geometry=1,
    )
    if series.direction is not None:
        meta.update(
            RescaleSlope=f"{series.slope:.11g}",  # It must fit the 16 characters of a DICOM number.
            RescaleIntercept=-series.range_cm_s,
            FlowVelocity=series.range_cm_s,
            VelocityUnits="cm/s",
            VelocityDirectionLPS=texts(series.direction),
        )
    if series.axis_name and not series.axis_name.startswith("oblique"):
        meta["FlowDirDisplay"] = "FLOW_DIR_{}_TO_{}".format(*series.axis_name)
    return meta


def write_mrd_images(result: Result, folder: Path) -> None:
    """Write an MRD stream of the images that a server would send."""
    with (folder / "flow.mrd").open("wb") as file:
        file.writelines(map(bytes, image_messages(result)))
        file.write(bytes(CLOSE))
