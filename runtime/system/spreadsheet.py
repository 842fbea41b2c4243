"""CSV files that spreadsheets open as they were meant."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path


def as_spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write text as text, and numbers to six figures. A number that is NaN leaves its cell empty."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value + 0.0:.6g}"
        return as_spreadsheet_text(str(value))

    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
