"""Many scans in one run, which can stop and carry on, and which one bad scan does not end."""

import csv
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from traceback import format_exc
from typing import Any

from flowinfer.runtime.cli.cohort_record import CohortRecord
from flowinfer.runtime.cli.job import Job
from flowinfer.runtime.data.result import remarks_on_scan
from flowinfer.runtime.errors import FlowError, explained, first_line, unforeseen
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.runtime.system.spreadsheet import as_spreadsheet_text
from flowinfer.runtime.writers.folder import tidy

SUMMARY_NAME = "summary.csv"
COLUMNS = ("scan", "status", "seconds", "model", "rate", "data_residual", "messages")


@dataclass(frozen=True)
class Outcome:
    scan: str
    status: str
    """This is ``done``, ``done before`` or ``failed``."""
    seconds: float = 0.0
    model: str = ""
    rate: float | None = None
    data_residual: float | None = None
    messages: list[str] = field(default_factory=list)
    """The reason for a failure, or else the warnings."""
    traceback: str = ""


def result_folders(scans: Sequence[Path], output: Path, *, by_case: bool) -> list[Path]:
    """Return a folder for each scan: its stem, below as many of its folders as tell it from the others.

    A challenge case keeps its tree from the task on. With ``by_case`` its files of several rates share one folder.
    """
    paths = [scan.absolute() for scan in scans]
    case_folders = [path.parent for path in paths if case_label(path)]

    def name(path: Path, depth: int) -> Path:
        parts, label = path.parent.parts[1:], case_label(path)
        if not label:
            return Path(*parts[max(0, len(parts) - depth) :], path.stem)
        levels_below_task = next((back for back, part in enumerate(reversed(parts)) if part.startswith("Task")), 0)
        folder = Path(*parts[-1 - max(levels_below_task, depth) :])
        has_several_rates = case_folders.count(path.parent) > 1
        return folder / label if has_several_rates and not by_case else folder

    for depth in range(max(len(path.parts) for path in paths)):
        names = [name(path, depth) for path in paths]
        # Some file systems do not tell letter case apart.
        distinct = {(str(each).casefold(), case_label(path)) for each, path in zip(names, paths, strict=True)}
        if len(distinct) == len(names):
            return [output / each for each in names]
    raise FlowError(
        "two inputs differ only in their ending or letter case, so they would share a folder; run them apart"
    )


def run_or_resume(job: Job) -> Outcome:
    """Run a job unless it is done. A record beside the results, with no name in it, says what they were made from."""
    name = str(job.source)
    try:
        tidy(job.folder)
        record = CohortRecord(job)
        if record.is_current and record.has_all_files and not job.overwrite:
            return Outcome(name, "done before", **record.figures)
        # What is left of this same job's result may be replaced unasked.
        job = replace(job, overwrite=job.overwrite or record.is_current)
        job.check_free()
        started = time.perf_counter()
        results = job.solve()
        figures: dict[str, Any] = {
            "model": results[0].solution.model,
            "rate": round(max(each.solution.rate for each in results), 2),
            "data_residual": round(max(each.solution.data_residual for each in results), 4),
            "messages": list(remarks_on_scan(results).warnings),
        }

        def add_record(staged: Path) -> None:
            figures["seconds"] = round(time.perf_counter() - started, 1)
            record.write(staged, [each.series_name for each in results] if len(results) > 1 else [""], figures)

        job.write(results, add_record)
        return Outcome(name, "done", **figures)
    except Exception as error:  # A fault on one scan must not cost the others.
        is_foreseen = isinstance(error, FlowError | OSError | MemoryError)
        reason = first_line(error) if is_foreseen else f"{unforeseen(error)}: {first_line(error)}"
        return Outcome(name, "failed", messages=[reason], traceback=format_exc() if job.is_verbose else "")


def run_on_dask(jobs: Sequence[Job], scheduler: str) -> Iterator[Outcome]:
    """Yield outcomes as they come. The scheduler gives the scan of a lost worker to another."""
    from distributed import Client, KilledWorker, as_completed

    with explained(f"cannot use the Dask scheduler {scheduler}", OSError, ValueError):
        client = Client(scheduler, timeout="20s", set_as_default=False)
    with client:
        futures = {client.submit(run_or_resume, job.absolute(), pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            name = str(futures[future].source)
            try:
                yield replace(future.result(), scan=name)
            except KilledWorker:
                reason = (
                    "it killed every worker that took it, probably for want of memory; start workers with "
                    "--memory-limit 0, as Dask otherwise gives each thread only one core's share"
                )
                yield Outcome(name, "failed", messages=[reason])
            except Exception as error:  # The cluster is gone.
                yield Outcome(name, "failed", messages=[f"on the cluster: {type(error).__name__}"])


def write_summary(outcomes: Sequence[Outcome], output: Path) -> Path:
    def cell(value: object) -> object:
        text = "; ".join(value) if isinstance(value, list) else value
        return as_spreadsheet_text(text) if isinstance(text, str) else text

    path = output / SUMMARY_NAME
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *([cell(getattr(each, name)) for name in COLUMNS] for each in outcomes)])
    return path


def require_own_summary(output: Path) -> None:
    """Each run writes the table anew, but never over a file of the user's."""
    path, header = output / SUMMARY_NAME, ",".join(COLUMNS)
    if path.exists() and not path.read_text("utf-8-sig", errors="replace").startswith(header):
        raise FlowError(f"{path} exists and is not flowinfer's; choose another place, or add --overwrite")
