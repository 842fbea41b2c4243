"""Find the scans that a path stands for."""

import re
from pathlib import Path

from flowinfer.runtime.errors import FlowError

SCAN_SUFFIXES = (".h5", ".hdf5", ".mrd", ".ismrmrd")
RESULT_NAMES = ("flow.h5", "flow.mrd")
FULL = "full"


def case_label(path: Path) -> str:
    """For the k-space file of a CMRx4DFlow case its kind, such as ``ktGaussian30``; empty for other files."""
    found = re.fullmatch(r"kdata_(full|ktGaussian\d+)\.mat", path.name)
    return found[1] if found else ""


def find_scans(path: Path, *, prefer_full: bool = False) -> list[Path]:
    """A file itself, or the scans anywhere in a directory. A case that has both kinds gives its undersampled files, or
    with ``prefer_full`` its fully sampled one."""
    if not path.is_dir():
        return [path]
    files = [
        file for file in sorted(path.rglob("*")) if not any(part[0] == "." for part in file.relative_to(path).parts)
    ]
    preferred = {file.parent for file in files if case_label(file) and (case_label(file) == FULL) == prefer_full}

    def is_scan(file: Path) -> bool:
        if label := case_label(file):
            return (label == FULL) == prefer_full or file.parent not in preferred
        return file.suffix.lower() in SCAN_SUFFIXES and file.name not in RESULT_NAMES and not file.is_dir()

    if scans := list(filter(is_scan, files)):
        return scans
    raise FlowError(f"the directory {path} holds no challenge case, and no file ending in {', '.join(SCAN_SUFFIXES)}")
