"""The files that ``flow-eval`` writes. This module is light on imports, so that a taken folder is refused at once."""

import re
from pathlib import Path

SCORES_TABLE, TABLE, CURVES = "scores.csv", "table.md", "curves.png"
VERDICT, VESSELS_TABLE, PICTURES = "verdict.md", "vessels.csv", "vessels"
SUMMARY = f"{PICTURES}/bland-altman.png"
NUMBERED_PICTURE = r"case-\d+-(R[\d.]+|vessel-\d+|protocol-\d+)\.png"


def own_files(folder: Path) -> list[Path]:
    """Return the files of every run, and the numbered pictures that an earlier one has left in ``folder``."""
    pictures = [*folder.glob("*.png"), *(folder / PICTURES).glob("*.png")]
    fixed = [folder / name for name in (SCORES_TABLE, TABLE, CURVES, VERDICT, VESSELS_TABLE, SUMMARY)]
    return fixed + [path for path in pictures if re.fullmatch(NUMBERED_PICTURE, path.name)]
