"""Write results in the chosen formats, into a folder that holds one scan's result."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.system.atomic import check_writable, flush
from flowinfer.runtime.system.swap import locked, staging, swap
from flowinfer.runtime.writers.faults import MissingFormatsError, explanation
from flowinfer.runtime.writers.folder import (
    cohort_records,
    holds_result,
    require_replaceable,
    require_room,
    result_files,
    settle_leftovers,
)
from flowinfer.runtime.writers.formats import DEFAULT_FORMATS, FORMATS, entry_patterns, format_names, submission_names

if TYPE_CHECKING:
    from flowinfer.runtime.data.result import Result

__all__ = ["DEFAULT_FORMATS", "FORMATS", "format_names", "write_outputs"]


def write_outputs(
    result: "Result | Sequence[Result]",
    folder: str | Path,
    formats: str | Iterable[str] = DEFAULT_FORMATS,
    *,
    overwrite: bool = False,
    keep_other_formats: bool = True,
    keep_finished: bool = False,
    add_files: Callable[[Path], None] = lambda staged: None,
) -> list[Path]:
    """Write a result into ``folder``, or each of a scan's several into a folder there. All appear, or nothing changes.

    Parameters
    ----------
    overwrite
        Replace the result that the folder holds, in all its formats. A file that is not ours is never replaced.
    keep_other_formats
        If the folder holds this very result, add to its files.
    keep_finished
        If some formats fail, and not for a fault of the disk, put the others in place before raising the error. This
        is for a result that is stored nowhere yet.
    add_files
        This is called with the hidden folder of the finished files, and may put in more that appear with them.
    """
    folder, names = Path(folder), format_names(formats)
    places = _by_place(result if isinstance(result, Sequence) else [result])
    check_writable([folder / "flow.h5"], overwrite=True)
    # HDF5 reports a full disk as RuntimeError when it closes a file.
    with explained(f"cannot write into {folder}", OSError, RuntimeError):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            settle_leftovers(folder)
            outdated, records = _outdated(places, folder, names, keep_other_formats)
            require_room(folder, names, outdated, overwrite=overwrite, places=places)
            with staging(folder) as staged:
                faults = _write(places, staged, names)
                if faults and not (keep_finished and len(faults) < len(names)):
                    raise next(iter(faults.values()))
                made = [folder / place / path.name for place in places for path in sorted((staged / place).iterdir())]
                if not faults:
                    add_files(staged)
                require_replaceable(_collisions(staged, folder), {*outdated, *records})
                swap(staged, [*records, *outdated])
    if faults:
        reasons = "; ".join(f"{name} was not written: {explanation(error)}" for name, error in faults.items())
        raise MissingFormatsError(f"{reasons}; the other formats were") from next(iter(faults.values()))
    return made


def load_writers(formats: Iterable[str]) -> dict[str, Callable[["Result", Path], None]]:
    return {name: resolve_name(f"{__package__}.{FORMATS[name].writer}") for name in formats}


def _by_place(results: Sequence["Result"]) -> dict[str, "Result"]:
    """Return each result by the name of its subfolder, which is empty for a single one."""
    if len(results) == 1:
        return {"": results[0]}
    places = {each.series_name: each for each in results}
    if not results or "" in places or len(places) < len(results):
        raise FlowError("a folder takes one result, or the series of one scan; give each scan a folder of its own")
    return places


def _outdated(
    places: dict[str, "Result"], folder: Path, formats: list[str], keep_other_formats: bool
) -> tuple[set[Path], list[Path]]:
    """Return our files that must make way, and the cohort's records that go with them."""
    first = next(iter(places.values()))
    label = first.acquired.case.label if first.acquired and first.acquired.case else ""
    own = result_files(folder, label)
    if not (own and keep_other_formats and _holds_results(folder, own, places)):
        return set(own), cohort_records(folder, label)
    patterns = [pattern for name in formats for pattern in FORMATS[name].files]
    patterns += submission_names(label) if "submission" in formats else ()
    rewritten = {file for place in places for pattern in patterns for file in (folder / place).glob(pattern)}
    return rewritten.intersection(own), []


def _holds_results(folder: Path, own: list[Path], places: dict[str, "Result"]) -> bool:
    """Return whether the folder's files show these very results, and would be replaced by the same."""
    from flowinfer.runtime.writers.identity import id_of

    def is_in(place: Path, result_id: str) -> bool:
        # Folders of release 0.1.0 may mix results. There the stored result decides, as it is the one that matters.
        files = [place / "flow.h5"] if place / "flow.h5" in own else own
        return any(holds_result(file, result_id) for file in files if place in (file.parent, file.parent.parent.parent))

    ids = {place: id_of(result) for place, result in places.items()}
    if "" in places and places[""].series_name and is_in(folder / places[""].series_name, ids[""]):
        raise FlowError(f"{folder} holds all series of this scan; write this one into its own folder there")
    return all(is_in(folder / place, result_id) for place, result_id in ids.items())


def _write(places: dict[str, "Result"], staged: Path, formats: list[str]) -> dict[str, Exception]:
    """Return the error of each format that failed. None of its files are left."""
    from concurrent.futures import ThreadPoolExecutor

    writers, faults = load_writers(formats), {}
    with ThreadPoolExecutor() as pool:
        for place, result in places.items():
            (staged / place).mkdir(exist_ok=True)
            jobs = {name: pool.submit(writer, result, staged / place) for name, writer in writers.items()}
            for name, job in jobs.items():
                try:
                    job.result()
                except Exception as error:
                    if isinstance(error, OSError) or (name == "h5" and isinstance(error, RuntimeError)):
                        raise  # On a full disk, the few files that fit must not replace an earlier result.
                    faults[name] = error
        for place in places:
            _remove(faults, staged / place)
        # Each thread takes many files, as handing out thousands one by one costs more than flushing them.
        files, most_waiting = [Path(name, file) for name, _, files in os.walk(staged) for file in files], 4
        list(pool.map(lambda start: list(map(flush, files[start::most_waiting])), range(most_waiting)))
    return faults


def _remove(formats: Collection[str], staged: Path) -> None:
    for pattern in (*entry_patterns(formats), *(submission_names("*") if "submission" in formats else ())):
        for path in list(staged.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _collisions(staged: Path, folder: Path) -> Iterable[Path]:
    """Yield what lies in ``folder`` where a staged file or folder is to go. Two real folders can be joined."""
    for path in staged.iterdir():
        target = folder / path.name
        if path.is_dir() and target.is_dir() and not target.is_symlink():
            yield from _collisions(path, target)
        elif os.path.lexists(target):
            yield target
