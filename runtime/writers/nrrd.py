"""Volume sequences for 3D Slicer, in LPS. Velocity is in mm/s and time in ms, as SlicerHeart's flow tools take them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from isal import igzip

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.identity import signature

FORMAT_VERSION = 1
MM_PER_CM = np.float32(10)


def write_nrrd(result: Result, folder: Path) -> None:
    """Write the magnitude, and a vector sequence or, with fewer than three directions, one for each component."""
    _save(result, result.magnitude, folder / "magnitude.seq.nrrd", {})
    units = {"VelocityUnits": "mm/s"}
    if len(result.velocity) == 3:
        frames = (MM_PER_CM * np.moveaxis(frame, 0, -1) for frame in result.velocity.swapaxes(0, 1))
        _save(result, frames, folder / "velocity.seq.nrrd", units, is_vector=True)
        return
    for number, (component, direction) in enumerate(zip(result.velocity, result.directions, strict=True), 1):
        name = "velocity" if len(result.velocity) == 1 else f"velocity-{number}"
        keys = units | {"VelocityDirectionLPS": _numbers(direction, " ")}
        _save(result, (MM_PER_CM * frame for frame in component), folder / f"{name}.seq.nrrd", keys)


def _numbers(values: Iterable[float], separator: str) -> str:
    return separator.join(f"{value + 0.0:.10g}" for value in values)


def _save(
    result: Result, frames: Iterable[np.ndarray], path: Path, keys: dict[str, str], *, is_vector: bool = False
) -> None:
    """Save ``frames``, each ``(Z, Y, X)`` or ``(Z, Y, X, 3)``. Taking them one by one avoids a whole copy."""
    count, *volume = result.magnitude.shape
    # Each axis has a size, a direction, a kind, a label and a unit. The fastest comes first.
    axes = [("3", "none", "vector", '""', '""')] if is_vector else []
    for size, step_mm in zip(volume[::-1], result.affine[:3, :3].T, strict=True):
        axes.append((str(size), f"({_numbers(step_mm, ',')})", "domain", '""', '""'))
    # Slicer keeps only one of several frames with the same time.
    is_timed = len(set(result.times_ms.round(3))) == count
    axes.append((str(count), "none", "list", *(('"time"', '"ms"') if is_timed else ('"frame"', '""'))))
    per_axis = zip(("sizes", "space directions", "kinds", "labels", "units"), zip(*axes, strict=True), strict=True)
    fields = {
        "type": "float",
        "dimension": str(len(axes)),
        "space": "left-posterior-superior",
        **{name: " ".join(values) for name, values in per_axis},
        "endian": "little",
        "encoding": "gzip",
        "space origin": f"({_numbers(result.affine[:3, 3], ',')})",
    }
    if is_vector:  # This marks the components as spatial, so that they are turned to RAS together with the grid.
        fields["measurement frame"] = "(1,0,0) (0,1,0) (0,0,1)"
    keys = {
        # Slicer calls the frames axis 3 even where the components come before them.
        "axis 3 index type": "numeric",
        "axis 3 index values": _numbers(result.times_ms.round(3) if is_timed else range(count), " "),
        "FormatVersion": str(FORMAT_VERSION),
        **keys,
    }
    if result.reading.inferred_frames:
        keys["InferredFrames"] = _numbers(result.reading.inferred_frames, " ")
    lines = [
        "NRRD0005",
        f"# {signature(result)}",
        *(f"{name}: {value}" for name, value in fields.items()),
        *(f"{name}:={value}" for name, value in keys.items()),
    ]
    with path.open("wb") as raw:
        raw.write("\n".join([*lines, "", ""]).encode())
        with igzip.IGzipFile("", "wb", 1, raw, mtime=0) as file:
            for frame in frames:
                file.write(frame.astype("<f4", copy=False).tobytes())
