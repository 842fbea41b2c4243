"""``params.csv`` of a CMRx4DFlow case, as the organisers or a spreadsheet saved it."""

import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path

from flowinfer.runtime.errors import FlowError, explained, quoted

COLUMNS = ("venc", "venc_order", "spatial_order", "resolution", "fov", "rr")


class Params:
    def __init__(self, path: Path) -> None:
        """Without the file, nothing is stated."""
        self._cells: dict[str, str] = {}
        if path.exists():
            with explained("cannot read params.csv", OSError, csv.Error):
                self._cells = _only_row(path.read_text("utf-8-sig", errors="replace").splitlines(keepends=True))

    def items(self, column: str) -> list[str]:
        cell = re.sub(r"""[\[\]'"]""", "", self._cells.get(column, "")).strip()
        # Commas separate the items only where nothing else does; otherwise they are decimal marks.
        items = cell.split(";") if ";" in cell or cell.count(",") < 2 else cell.split(",")
        return [item.strip() for item in items if item.strip().lower() not in ("", "nan")]

    def numbers(self, column: str, *counts: int) -> list[float]:
        """One of ``counts`` positive numbers, or none."""
        items = self.items(column)
        try:
            numbers = [float(item.replace(",", ".")) for item in items]
        except ValueError:
            numbers = [math.nan]
        is_ambiguous = any(re.fullmatch(r"[1-9]\d{0,2},\d{3}", item) for item in items)
        if items and (is_ambiguous or len(numbers) not in counts or not all(0 < each < 1e5 for each in numbers)):
            raise FlowError(
                f"in params.csv, {column} is {quoted(self._cells[column])}; it needs {' or '.join(map(str, counts))} "
                "positive number(s), with ; between them and . as the decimal mark"
            )
        return numbers


def _only_row(lines: list[str]) -> dict[str, str]:
    for delimiter in ",;\t|":
        rows: Iterator[list[str]] = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in rows:
            names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in row]
            known = [name for name in names if name in COLUMNS]
            if len(known) < 2:
                continue
            values = {tuple(cells) for cells in rows if sum(bool(cell.strip()) for cell in cells) > 1 and cells != row}
            if len(values) != 1 or len(set(known)) < len(known):
                raise FlowError("params.csv needs each column once, and exactly one row of values under its header")
            cells = values.pop()
            if any(cell.strip() for cell in cells[len(names) :]) or len(cells) <= names.index(known[-1]):
                raise FlowError("params.csv has other columns in its row than in its header; put lists in quotes")
            return dict(zip(names, cells, strict=False))
    raise FlowError("params.csv has no header with columns such as VENC and venc_order; save it as UTF-8 CSV")
