"""What ``flow-measure`` reads: results in folders, a CSV of points, and masks."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from flowinfer.runtime.data.axes import LPS_TO_RAS
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.writers.flow_table import NOT_MEASURED

RESULT_NAME = "flow.h5"
NAME_HEADINGS = ("vessel", "name", "label")
DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Point:
    name: str
    position_mm: Sequence[float]
    """LPS."""
    radius_mm: float | None = None
    normal: Sequence[float] | None = None
    scan: str = ""
    """The end of the name of the scan that it lies in; empty for every scan."""

    def lies_in(self, scan: str) -> bool:
        wanted = PurePosixPath(self.scan.replace("\\", "/").removesuffix(RESULT_NAME)).parts
        return not wanted or Path(scan).absolute().parts[-len(wanted) :] == wanted or self.scan == scan


def find_results(paths: Sequence[Path]) -> dict[str, Path]:
    """Return each result's file by its scan's name, which is its folder. Folders are searched to any depth."""
    files = []
    for path in paths:
        below = sorted(path.rglob(RESULT_NAME)) if path.is_dir() else [path]
        # Hidden folders hold results that are half written.
        below = [file for file in below if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        if not below:
            raise FlowError(f"{path} holds no {RESULT_NAME}; reconstruct with flow-infer, and h5 among the formats")
        files += below
    distinct = {file.resolve(): file for file in files}.values()
    return {
        (file.parent if file.name == RESULT_NAME and file.parent.name else file).as_posix(): file for file in distinct
    }


def read_points(path: Path) -> list[Point]:
    """Read a table with the columns l, p, s or r, a, s, and perhaps vessel, scan, radius and normal_l, _p, _s."""
    with explained(f"cannot read {path}, which must be CSV in UTF-8", OSError, ValueError, csv.Error):
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        first, delimiter = _find_headings(path, lines)
        table = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        headings = [_heading(cell) for cell in next(table)]
        rows = [(first + table.line_num, list(map(_plain, row))) for row in table if "".join(row).strip()]
    if repeated := [name for name in headings if name and headings.count(name) > 1]:
        raise FlowError(f"{path} has the column {quoted(repeated[0])} twice")
    points: list[Point] = []
    for number, row in rows:
        where = f"{path}, line {number}"
        if any(row[len(headings) :]):
            raise FlowError(f"{where} has more cells than there are headings; write decimals with a point")
        cells = dict(zip(headings, row, strict=False))
        # Our own table has rows without a place, for what could not be measured.
        if cells.get("l") or not cells.get("warnings", "").startswith(NOT_MEASURED):
            points.append(_point(cells, f"point {len(points) + 1}", where))
    if not points:
        raise FlowError(f"{path} holds no points")
    return points


def _plain(cell: str) -> str:
    """Return a cell on one line, without control characters."""
    return "".join(filter(str.isprintable, " ".join(cell.split())))


def _heading(cell: str) -> str:
    """Reduce ``Point L (mm)``, ``point_l_mm`` and the like to ``l``."""
    return "".join(word for word in re.findall(r"[a-z0-9]+", cell.lower()) if word not in ("point", "mm"))


def _find_headings(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    """Return the number of the line with the headings, which may have titles above it, and its delimiter."""
    for number, line in enumerate(lines):
        for delimiter in DELIMITERS:
            headings = set(map(_heading, line.split(delimiter)))
            if headings >= set("lps") or headings >= set("ras"):
                return number, delimiter
    raise FlowError(f"{path} needs the columns l, p and s, or r, a and s, in mm; x, y and z could be either")


def _point(cells: Mapping[str, str], default_name: str, where: str) -> Point:
    def number(heading: str) -> float:
        text = cells.get(heading, "")
        # No position in a patient reaches 1000 mm, so a comma can only mark decimals.
        with explained(f"{where} needs a number for {heading}", ValueError):
            return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))

    def vector(prefix: str) -> list[float]:
        if f"{prefix}r" in cells and f"{prefix}l" not in cells:
            return [sign * number(prefix + axis) for sign, axis in zip(LPS_TO_RAS, "ras", strict=True)]
        return [number(prefix + axis) for axis in "lps"]

    has_normal = any(cells.get(f"normal{axis}") for axis in "lpras")
    return Point(
        name=next((cells[heading] for heading in NAME_HEADINGS if cells.get(heading)), default_name),
        position_mm=vector(""),
        radius_mm=number("radius") if cells.get("radius") else None,
        normal=vector("normal") if has_normal else None,
        scan=cells.get("scan", ""),
    )


def read_mask(path: Path, result: Result) -> np.ndarray:
    """Read a NumPy array as it is, or a NIfTI image into the result's axes, with X last."""
    import nibabel

    from flowinfer.runtime.writers.nifti import ras_affine

    unreadable = (OSError, ValueError, EOFError, nibabel.filebasedimages.ImageFileError)
    with explained(f"cannot read the mask {path}", *unreadable):
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path))
        # Segmentation tools may save it with its axes in another order.
        image, affine = nibabel.Nifti1Image.from_filename(path), ras_affine(result)
        turn = nibabel.orientations.ornt_transform(nibabel.io_orientation(image.affine), nibabel.io_orientation(affine))
        image = image.as_reoriented(turn)
        if not np.allclose(image.affine, affine, atol=0.02):
            raise FlowError(f"the mask {path} is not on the grid of the result; draw it on its pcmra.nii.gz")
        return np.asarray(image.dataobj).T
