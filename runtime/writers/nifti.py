"""NIfTI. The format counts in RAS, so positions and vectors both have their first two parts negated."""

import json
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from isal import igzip

from flowinfer.runtime.data.axes import LPS_TO_RAS
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.identity import signature

FORMAT_VERSION = 1
SPATIAL_VECTOR = "displacement vector"
"""Intent 1006. ITK turns such vectors to LPS together with the grid, and leaves those of intent 1007 as they are."""


def write_nifti(result: Result, folder: Path) -> None:
    save = partial(_save, result, signature(result))
    save(result.magnitude, folder / "magnitude.nii.gz", "magnitude")
    save(result.mask.astype(np.uint8), folder / "mask.nii.gz", "1 where there is signal")
    if not len(result.velocity):
        return
    save(result.pcmra, folder / "pcmra.nii.gz", "PC-MRA")
    is_vector = len(result.velocity) == 3
    signs = np.array(LPS_TO_RAS) if is_vector else np.ones(len(result.velocity))
    text = "velocity in cm/s along R, A, S" if is_vector else "velocity in cm/s; directions in velocity.json"
    save(result.velocity, folder / "velocity.nii.gz", text, signs, SPATIAL_VECTOR if is_vector else "vector")
    if result.velocity_error_cm_s is not None:
        text = "standard error of each velocity component in cm/s"
        save(result.velocity_error_cm_s, folder / "velocity-error.nii.gz", text, intent="vector")
    directions = result.directions * signs[:, None] * LPS_TO_RAS + 0.0
    image_axes = ras_affine(result)[:3, :3] / result.voxel_mm
    sidecar = {
        "FormatVersion": FORMAT_VERSION,
        "Units": "cm/s",
        "CoordinateSystem": "RAS",
        "ComponentDirectionsRAS": directions.tolist(),
        "VelocityEncodingDirection": (directions @ image_axes).tolist(),
        "Venc": result.provenance.settings["venc"],
        "TriggerTime": result.times_ms.tolist(),
        "InferredFrames": result.reading.inferred_frames,
        "Corrections": [correction.as_plain() for correction in result.corrections],
        "Warnings": result.remarks.warnings,
        "Model": result.solution.model,
        "SoftwareVersions": f"flowinfer {result.provenance.flowinfer_version}",
        "ScanId": result.provenance.scan_id,
        "Source": result.attributes.get("source"),
        "Chain": result.attributes.get("chain"),
    }
    (folder / "velocity.json").write_text(json.dumps(sidecar, indent=2))


def ras_affine(result: Result) -> np.ndarray:
    return np.diag([*LPS_TO_RAS, 1]) @ result.affine


def _save(
    result: Result,
    signed: str,
    values: np.ndarray,
    path: Path,
    description: str,
    signs: np.ndarray | None = None,
    intent: str = "none",
) -> None:
    """Save ``values``, which has X last as NIfTI has on disk. ``signs`` multiply it along its first axis."""
    header = nibabel.Nifti1Header()
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape[::-1])
    affine = ras_affine(result)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm", "sec")
    header["descrip"], header["toffset"] = f"{description}; {signed}", result.times_ms[0] / 1000
    header["pixdim"][4] = result.frame_ms / 1000
    header.set_intent(intent)
    if result.reading.inferred_frames and values.ndim > 3:
        remark = json.dumps({"InferredFrames": result.reading.inferred_frames})
        header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", remark.encode()))
    # Frame by frame, so that nothing is copied whole; ISA-L compresses ten times as fast as zlib.
    with path.open("wb") as raw, igzip.IGzipFile("", "wb", 1, raw, mtime=0) as file:
        header.write_to(file)
        for index in np.ndindex(values.shape[:-3]):
            file.write((values[index] if signs is None else values[index] * np.float32(signs[index[0]])).tobytes())
