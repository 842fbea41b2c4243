"""Find the scans that a path stands for, and the files beside them that are not scans."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.file_kinds import FileKind

SCAN_SUFFIXES = (".h5", ".hdf5", ".mrd", ".ismrmrd")
TWIX_SUFFIX = ".dat"
RESULT_NAMES = ("flow.h5", "flow.mrd")
CASE_FILES = r"params\.csv|coilmap\.mat|segmask\.mat|usmask_.*\.mat"
"""The files of a CMRx4DFlow case that go with its k-space."""
FULL = "full"

OTHER_RATE = FileKind("another sampling of a challenge case", "name the file itself to use it")
CONVERTED = FileKind("twix with an ISMRMRD file of the same name beside it", "that one is used in its place")
OTHER_ENDING = FileKind("possibly raw data, but with an unusual ending", "name the file itself to use it")
UNREADABLE = FileKind("a file that cannot be opened", "check its permissions")


def case_label(path: Path) -> str:
    """Return the sampling of a CMRx4DFlow case's k-space file, such as ``ktGaussian30``, or "" for other files."""
    found = re.fullmatch(r"kdata_(full|ktGaussian\d+)\.mat", path.name)
    return found[1] if found else ""


def find_scans(path: Path, *, prefer_full: bool = False) -> list[Path]:
    """Return a file itself, or the scans anywhere in a directory.

    A challenge case that has both kinds gives its undersampled files, or with ``prefer_full`` its fully sampled one.
    """
    if not path.is_dir():
        return [path]
    files = _visible_files(path)
    if scans := _scans_among(files, prefer_full):
        return scans
    problem = (
        f"the directory {path} holds no challenge case, no Siemens twix file, and no file ending in "
        f"{', '.join(SCAN_SUFFIXES)}"
    )
    for file in files:
        if (kind := _why_skipped(file)) is not file_kinds.UNKNOWN:
            raise FlowError(f"{problem}. {file.relative_to(path)} is {kind.name}; {kind.advice}")
    raise FlowError(problem)


def skipped_files(inputs: Iterable[Path], scans: Iterable[Path], output: Path | None = None) -> list[tuple[str, str]]:
    """Return the name of each file in the directories among ``inputs`` that is not one of ``scans``, and the reason.

    Files of one kind in one folder, such as a DICOM series, share an entry. The results in ``output`` are not listed.
    """
    used = set(scans)
    case_folders = {scan.parent for scan in used if case_label(scan)}
    groups: dict[tuple[Path, FileKind], list[Path]] = defaultdict(list)
    for folder in filter(Path.is_dir, inputs):
        # Where the output folder holds the input too, results cannot be told from other files by their place.
        results = output.resolve() if output and not folder.resolve().is_relative_to(output.resolve()) else None
        for file in _visible_files(folder):
            is_case_file = file.parent in case_folders and re.fullmatch(CASE_FILES, file.name)
            is_result = results and file.resolve().is_relative_to(results)
            if file not in used and not is_case_file and not is_result:
                groups[file.parent, _why_skipped(file)].append(file)
                used.add(file)
    return [(_group_name(files), f"{kind.name}; {kind.advice}") for (_, kind), files in groups.items()]


def _group_name(files: list[Path]) -> str:
    most_named = 5
    names = ", ".join([str(files[0]), *(file.name for file in files[1:most_named])])
    return f"{names} and {len(files) - most_named} more" if len(files) > most_named else names


def _visible_files(folder: Path) -> list[Path]:
    """Links that lead nowhere are kept, so that a missing scan is reported."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def _scans_among(files: list[Path], prefer_full: bool) -> list[Path]:
    def is_preferred(case: Path) -> bool:
        return (case_label(case) == FULL) == prefer_full

    folders_with_preferred = {file.parent for file in files if case_label(file) and is_preferred(file)}

    def is_scan(file: Path) -> bool:
        if case_label(file):
            return is_preferred(file) or file.parent not in folders_with_preferred
        if file.suffix.lower() == TWIX_SUFFIX:  # Many programs use this ending.
            return _kind(file) in (file_kinds.TWIX, UNREADABLE) and not _has_converted_copy(file)
        return file.suffix.lower() in SCAN_SUFFIXES and file.name not in RESULT_NAMES and not _is_ge_archive(file)

    return [file for file in files if is_scan(file)]


def _has_converted_copy(twix: Path) -> bool:
    return any(
        copy.exists() and copy.name not in RESULT_NAMES for copy in (twix.with_suffix(each) for each in SCAN_SUFFIXES)
    )


def _is_ge_archive(file: Path) -> bool:
    """A converted archive may have kept the name, so the content decides. That needs h5py, which is slow to import."""
    if not file.name.startswith("ScanArchive"):
        return False
    from flowinfer.runtime.readers.mrd_hdf5 import kind_of_hdf5_file

    return kind_of_hdf5_file(file) is file_kinds.GE_ARCHIVE


def _kind(file: Path) -> FileKind:
    try:
        # Opening a pipe or a device could wait for ever.
        return file_kinds.kind_of_file(file) if file.is_file() else UNREADABLE
    except OSError:
        return UNREADABLE


def _why_skipped(file: Path) -> FileKind:
    if case_label(file):
        return OTHER_RATE
    if file.name in RESULT_NAMES:
        return file_kinds.RESULT
    if _is_ge_archive(file):
        return file_kinds.GE_ARCHIVE
    kind = _kind(file)
    if kind is file_kinds.TWIX and file.suffix.lower() == TWIX_SUFFIX:
        return CONVERTED
    return kind if kind.advice else OTHER_ENDING
