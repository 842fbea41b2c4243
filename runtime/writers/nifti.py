"""NIfTI. The format counts in RAS, so positions and vectors both have their first two parts negated."""

import json
from pathlib import Path

import nibabel
import numpy as np
from isal import igzip

from flowinfer.runtime.data.result import Result

FORMAT_VERSION = 1
LPS_TO_RAS = np.array([-1.0, -1.0, 1.0])


def write_nifti(result: Result, folder: Path) -> None:
    _save(result, result.magnitude, folder / "magnitude.nii.gz", "magnitude")
    _save(result, result.mask.astype(np.uint8), folder / "mask.nii.gz", "1 where there is signal")
    if not len(result.velocity):
        return
    _save(result, result.pcmra, folder / "pcmra.nii.gz", "PC-MRA")
    is_vector = len(result.velocity) == 3
    signs = LPS_TO_RAS if is_vector else np.ones(len(result.velocity))
    text = "velocity in cm/s along R, A, S" if is_vector else "velocity in cm/s; directions in velocity.json"
    _save(result, result.velocity, folder / "velocity.nii.gz", text, signs)
    directions = result.directions * signs[:, None] * LPS_TO_RAS + 0.0
    image_axes = LPS_TO_RAS[:, None] * result.affine[:3, :3] / result.voxel_mm
    sidecar = {
        "FormatVersion": FORMAT_VERSION,
        "Units": "cm/s",
        "CoordinateSystem": "RAS",
        "ComponentDirectionsRAS": directions.tolist(),
        "VelocityEncodingDirection": (directions @ image_axes).tolist(),
        "Venc": result.provenance.settings["venc"],
        "TriggerTime": result.times_ms.tolist(),
        "Corrections": [correction.as_plain() for correction in result.corrections],
        "Warnings": result.remarks.warnings,
        "Model": result.solution.model,
        "SoftwareVersions": f"flowinfer {result.provenance.flowinfer_version}",
    }
    (folder / "velocity.json").write_text(json.dumps(sidecar, indent=2))


def ras_affine(result: Result) -> np.ndarray:
    return np.diag([*LPS_TO_RAS, 1]) @ result.affine


def _save(result: Result, values: np.ndarray, path: Path, description: str, signs: np.ndarray | None = None) -> None:
    """Save ``values``, which has X last as NIfTI has on disk. With ``signs``, its first axis holds components."""
    header = nibabel.Nifti1Header()
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape[::-1])
    affine = ras_affine(result)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm", "sec")
    header["descrip"], header["toffset"] = description, result.times_ms[0] / 1000
    header["pixdim"][4] = result.frame_ms / 1000
    if signs is not None:
        header.set_intent("vector")
    # Frame by frame, so that nothing is copied whole; ISA-L compresses ten times as fast as zlib.
    with path.open("wb") as raw, igzip.IGzipFile("", "wb", 1, raw, mtime=0) as file:
        header.write_to(file)
        for index in np.ndindex(values.shape[:-3]):
            file.write((values[index] if signs is None else values[index] * np.float32(signs[index[0]])).tobytes())
