"""Give a stored result its patient and study back, from the raw data that it was made from."""

from dataclasses import replace

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.provenance import Trace
from flowinfer.runtime.data.readouts import NOT_IMAGE_DATA
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.sources import Source, open_scan

POSITION_TOLERANCE_MM = 0.05
NO_PATIENT = "flow.h5 holds no patient details, so this DICOM has no patient, and a study of its own"
UNCONFIRMED = "the patient was taken from a raw file that could be matched to this result only by its geometry"


def with_patient(result: Result, source: Source, measurement: int | None = None) -> Result:
    """Return ``result`` with the header of the raw data in ``source``, so that its DICOM has the patient and study.

    Raw data of any other scan is refused. A result of release 0.1.0 does not record its samples, so there only the
    matrix, voxel size and position can be compared, and a note says so.
    """
    recorded, trace = result.provenance.source, Trace()
    with open_scan(source, measurement) as scan:
        header, is_in_place = Header(scan.header_xml), False
        for block in trace.watched(scan.blocks):
            is_in_place |= _lies_at(result, block.head["position"][~block.flagged(*NOT_IMAGE_DATA)])
            if trace.has_enough and (recorded or is_in_place):
                break
    if recorded and recorded.samples_sha256 == trace.samples_sha256:
        return replace(result, header=header)
    if not recorded and is_in_place and _has_grid(result, header):
        return replace(result, header=header).noted(UNCONFIRMED)
    raise FlowError("the raw data is not that of this result, so its patient is not taken; name the scan's own file")


def _lies_at(result: Result, positions_mm: np.ndarray) -> bool:
    """Return whether any of ``positions_mm (n, 3)`` is the centre of the result's slab or middle slice."""
    centre_mm = (result.affine @ (*(np.array(result.mask.shape[::-1]) // 2), 1))[:3]
    return bool((np.linalg.norm(positions_mm - centre_mm, axis=1) < POSITION_TOLERANCE_MM).any())


def _has_grid(result: Result, header: Header) -> bool:
    recon = header.spaces()[1]
    return recon.matrix[:2] == result.mask.shape[:0:-1] and np.allclose(recon.voxel_mm[:2], result.voxel_mm[:2], 1e-3)
