"""``params.csv`` of a CMRx4DFlow case, as the organisers or a spreadsheet saved it."""

import csv
import math
import re
from pathlib import Path

from flowinfer.runtime.errors import FlowError, explained, quoted

UNITS = {"venc": "cm_s", "venc_order": "", "spatial_order": "", "resolution": "mm", "fov": "mm", "rr": "ms"}
"""The columns that are read, and the unit that their heading may add."""
OTHER_HEADINGS = {
    "voxel_size": "resolution",
    "spatial_resolution": "resolution",
    "field_of_view": "fov",
    "rr_interval": "rr",
}
LARGEST_NUMBER = 1e5
"""No VENC, length or heartbeat comes near this."""
DELIMITERS = ",;\t|"


class Params:
    def __init__(self, path: Path) -> None:
        """Without the file, nothing is stated."""
        self._cells: dict[str, str] = {}
        if path.exists():
            with explained("cannot read params.csv", OSError, csv.Error):
                self._cells = _only_row(path.read_text("utf-8-sig", errors="replace").splitlines(keepends=True))

    def items(self, column: str) -> list[str]:
        """Return the items of a column's list, or none if it is absent or blank."""
        cell = re.sub(r"""[\[\]'"]""", "", self._cells.get(column, "")).strip()
        # Commas separate the items only where nothing else does; otherwise they are decimal marks.
        has_comma_list = ";" not in cell and cell.count(",") >= 2
        items = [item.strip() for item in cell.split("," if has_comma_list else ";")]
        if all(item.lower() in ("", "nan") for item in items):
            return []
        return items if items[-1] else items[:-1]  # A list may end with its separator.

    def numbers(self, column: str, *counts: int) -> list[float]:
        """Return a column's positive numbers, of which there must be one of ``counts``, or none if it is blank."""
        if not (items := self.items(column)):
            return []
        try:
            numbers = [float(item.replace(",", ".")) for item in items]
        except ValueError:
            numbers = [math.nan]
        may_be_thousands = any(re.fullmatch(r"[1-9]\d{0,2},\d{3}", item) for item in items)
        may_be_a_pair = 2 in counts and len(items) == 1 and "," in items[0]
        is_usable = len(numbers) in counts and all(0 < number < LARGEST_NUMBER for number in numbers)
        if may_be_thousands or may_be_a_pair or not is_usable:
            raise FlowError(
                f"in params.csv, {column} is {quoted(self._cells[column])}; it needs {' or '.join(map(str, counts))} "
                "positive number(s), with ; between them and . as the decimal mark"
            )
        return numbers


def _column(heading: str) -> str:
    """Return the column that a heading such as ``Resolution (mm)`` names, or "" if it is none of ours."""
    words = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    for name, column in {**{column: column for column in UNITS}, **OTHER_HEADINGS}.items():
        if words in (name, f"{name}_{UNITS[column]}"):
            return column
    return ""


def _only_row(lines: list[str]) -> dict[str, str]:
    """Return the cells by column. The delimiter is the one that gives a header with at least two of our columns."""
    for delimiter in DELIMITERS:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        for number, header in enumerate(rows):
            if sum(bool(_column(heading)) for heading in header) >= 2:
                return _cells(header, rows[number + 1 :])
    raise FlowError("params.csv has no header with columns such as VENC and venc_order; save it as UTF-8 CSV")


def _cells(header: list[str], rows: list[list[str]]) -> dict[str, str]:
    places = [(column, place) for place, column in enumerate(map(_column, header)) if column]
    # A row with a single cell is a remark, and a row that is repeated adds nothing.
    filled = {tuple(row) for row in rows if sum(bool(cell.strip()) for cell in row) > 1 and row != header}
    if len(filled) != 1 or len(dict(places)) < len(places):
        raise FlowError("params.csv needs each column once, and exactly one row of values under its header")
    cells = filled.pop()
    _, last_place = places[-1]
    if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= last_place:
        raise FlowError("params.csv has other columns in its row than in its header; put lists in quotes")
    return {column: cells[place] for column, place in places}
