"""A folder holds the result of one scan. This finds that result's files, and nothing that is not ours.

Files are told by their name and content, so the rule also holds for folders that were copied or are of release 0.1.0.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.system.atomic import PARTIAL, check_writable
from flowinfer.runtime.system.swap import STAGES, locked, settle
from flowinfer.runtime.writers.formats import FORMATS, entry_patterns, submission_names

SERIES_FOLDER = r"[a-z]+-\d+(_[a-z]+-\d+)*"
SERIES_COUNTERS = ("slice", "set", "contrast", "repetition")
COHORT_RECORD = ".flowinfer.json"
START_BYTES = 8192
GZIP_START = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
"""Ours state no name, time, level or system. Other programs' differ, so a mask that one has edited is not ours."""
GZIP_WINDOW = 16 + zlib.MAX_WBITS


def cohort_record_name(label: str) -> str:
    """Return the name of the record that a cohort leaves beside a result. ``label`` is that of a challenge case."""
    return f".flowinfer-{label}.json" if label else COHORT_RECORD


def result_files(folder: Path, label: str = "") -> list[Path]:
    """Return our files in ``folder`` and its series' folders, with the submission of the case ``label``."""
    places = [folder, *filter(_is_series_folder, sorted(folder.glob("*-*")))]
    files = [file for place in places for file in _own_files(place)]
    return files + [folder / name for name in submission_names(label) if label and (folder / name).is_file()]


def read_cohort_record(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def cohort_records(folder: Path, label: str = "") -> list[Path]:
    """Return the records that no longer hold once the result is replaced. Another rate's submission keeps its own."""

    def is_outdated(path: Path) -> bool:
        its_label = path.stem.removeprefix(".flowinfer-")
        return its_label == label or read_cohort_record(path).get("files") != list(submission_names(its_label))

    return [path for path in folder.glob(".flowinfer*.json") if is_outdated(path)]


def holds_result(file: Path, result_id: str) -> bool:
    """Return whether one of our files is known to show this result. A picture or a report does not say."""
    if file.name != "flow.h5":
        return result_id.encode() in _start(file)
    from flowinfer.runtime.writers.flow_h5 import read_result
    from flowinfer.runtime.writers.identity import id_of

    try:
        return id_of(read_result(file)) == result_id
    except FlowError:
        return False


def require_room(
    folder: Path, formats: Collection[str], own: Collection[Path], *, overwrite: bool, places: Iterable[str] = ("",)
) -> None:
    """Refuse to write ``formats`` over the ``own`` files unasked, or ever over a file that is not ours."""
    if own and not overwrite:
        raise FlowError(
            f"{min(own)} exists, and a folder holds one result; choose another place, or add --overwrite to replace it"
        )
    names = [name for name in entry_patterns(formats) if "*" not in name]
    paths = [folder / place / name for place in places for name in names]
    check_writable([*paths, folder / COHORT_RECORD], overwrite=True)
    if not overwrite:
        check_writable(paths, overwrite=False)
    # Folders may stay with what a user has put into them.
    require_replaceable((path for path in paths if path.suffix or path.is_symlink() or not path.is_dir()), own)


def require_replaceable(paths: Iterable[Path], own: Collection[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and path not in own:
            raise FlowError(f"{path} is not as flowinfer wrote it, so it is kept; move it, or choose another place")


def tidy(folder: Path) -> None:
    """Settle what killed runs have left in ``folder``, unless a run is writing there now."""
    if any(folder.glob(f"{PARTIAL}*/")):
        with locked(folder, wait=False) as is_free:
            if is_free:
                settle_leftovers(folder)


def settle_leftovers(folder: Path) -> None:
    """Settle the hidden folders in a locked ``folder``. Those of release 0.1.0 hold a result's files directly."""
    known = [*STAGES, *entry_patterns(FORMATS), *submission_names("*"), *(f"{name}-*" for name in SERIES_COUNTERS)]
    for work in folder.glob(f"{PARTIAL}*/"):
        with contextlib.suppress(PermissionError):  # It is another user's.
            names = [path.name for path in work.iterdir()]
            if not work.is_symlink() and all(any(fnmatchcase(name, each) for each in known) for name in names):
                settle(work)


def _is_series_folder(path: Path) -> bool:
    """A cohort's scan or a run of its own may have a name like a series', but is another result."""
    counters = re.findall(r"[a-z]+", path.name) if re.fullmatch(SERIES_FOLDER, path.name) else []
    if not counters or not set(counters) <= set(SERIES_COUNTERS) or path.is_symlink() or not path.is_dir():
        return False
    if (path / COHORT_RECORD).exists():
        return False
    if not (path / "flow.h5").is_file():
        return True
    from flowinfer.runtime.writers.flow_h5 import stored_series_name

    return stored_series_name(path / "flow.h5") in (path.name, None)


def _own_files(place: Path) -> Iterator[Path]:
    for pattern, start in (entry for each in FORMATS.values() for entry in each.files.items()):
        for file in sorted(place.glob(pattern)):
            inner_folders = file.parents[: pattern.count("/")]
            if not file.is_file() or any(path.is_symlink() for path in (file, *inner_folders)):
                continue
            if _is_stored_result(file) if pattern == "flow.h5" else re.search(start, _start(file), re.DOTALL):
                yield file


def _is_stored_result(file: Path) -> bool:
    """Raw data may have this name too. A file that is of no kind at all counts as a damaged result."""
    from flowinfer.runtime.readers.mrd_hdf5 import kind_of_hdf5_file

    return file_kinds.kind_of_file(file) is file_kinds.UNKNOWN or kind_of_hdf5_file(file) is file_kinds.RESULT


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        start = stream.read(START_BYTES)
    if not start.startswith(GZIP_START):
        return start
    try:
        return zlib.decompressobj(GZIP_WINDOW).decompress(start, START_BYTES)
    except zlib.error:
        return b""
