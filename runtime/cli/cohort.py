"""Many scans in one run, which can stop and carry on, and which one bad scan does not end."""

import csv
import hashlib
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from flowinfer.runtime.cli.job import Job
from flowinfer.runtime.data.result import remarks_on_scan
from flowinfer.runtime.errors import FlowError, explained, first_line
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.runtime.settings.merging import merge_settings
from flowinfer.runtime.system.atomic import atomic_path

SUMMARY_NAME = "summary.csv"
RECORD_VERSION = 1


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
    assert job.source
    name, label = str(job.source), case_label(job.source)
    path = job.folder / (f".flowinfer-{label}.json" if label else ".flowinfer.json")
    try:
        record = {"format_version": RECORD_VERSION, "fingerprint": _fingerprint(job)}
        earlier = _read_record(path)
        is_ours = record.items() <= earlier.items()
        if (
            is_ours
            and not job.overwrite
            and earlier.get("files")
            and all((job.folder / file).exists() for file in earlier["files"])
        ):
            return Outcome(name, "done before", **earlier["figures"])
        started = time.perf_counter()

        def claim() -> None:
            """From here on the folder's results are this job's, so after a crash it may replace them."""
            if not job.overwrite and not is_ours:
                job.check_free()
            if is_ours:
                for leftover in job.folder.glob(".partial-*/"):
                    shutil.rmtree(leftover, ignore_errors=True)
            _write_record(path, record)

        results, files = job.run(before_writing=claim, replaces=is_ours)
        figures: dict[str, Any] = {
            "seconds": round(time.perf_counter() - started, 1),
            "model": results[0].solution.model,
            "rate": round(max(each.solution.rate for each in results), 2),
            "data_residual": round(max(each.solution.data_residual for each in results), 4),
            "messages": list(remarks_on_scan(results).warnings),
        }
        _write_record(
            path, record | {"files": [str(file.relative_to(job.folder)) for file in files], "figures": figures}
        )
        return Outcome(name, "done", **figures)
    except (FlowError, OSError, MemoryError) as error:
        return Outcome(name, "failed", messages=[first_line(error)])
    except Exception as error:  # A fault of ours on one scan must not cost the others.
        return Outcome(name, "failed", messages=[f"internal error: {type(error).__name__}: {first_line(error)}"])


def _fingerprint(job: Job) -> str:
    """Return a hash of the settings, and of the size and time of every file that the job reads."""
    assert job.source
    settings = merge_settings(job.absolute().choices).stated()
    files = [job.source, *(Path(value) for value in settings.values() if isinstance(value, str | Path))]
    if case_label(job.source):
        files += [job.source.with_name(name) for name in ("params.csv", "coilmap.mat", "segmask.mat")]
    states = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    described = (states, sorted(settings.items()), sorted(job.formats), job.measurement)
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _read_record(path: Path) -> Mapping[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_record(path: Path, record: Mapping[str, Any]) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(record))


def run_on_dask(jobs: Sequence[Job], scheduler: str) -> Iterator[Outcome]:
    """Yield outcomes as they come. The scheduler gives the scan of a lost worker to another."""
    from distributed import Client, as_completed

    with explained(f"cannot use the Dask scheduler {scheduler}", OSError, ValueError):
        client = Client(scheduler, timeout="20s", set_as_default=False)
    with client:
        futures = {client.submit(run_or_resume, job.absolute(), pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            name = str(futures[future].source)
            try:
                yield replace(future.result(), scan=name)
            except Exception as error:  # It killed every worker that took it, or the cluster is gone.
                yield Outcome(name, "failed", messages=[f"on the cluster: {type(error).__name__}"])


def as_spreadsheet_text(text: str) -> str:
    """Quote text that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def write_summary(outcomes: Sequence[Outcome], output: Path) -> Path:
    def cell(value: object) -> object:
        text = "; ".join(value) if isinstance(value, list) else value
        return as_spreadsheet_text(text) if isinstance(text, str) else text

    names = [entry.name for entry in fields(Outcome)]
    path = output / SUMMARY_NAME
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file).writerows([names, *([cell(getattr(each, name)) for name in names] for each in outcomes)])
    return path


def require_own_summary(output: Path) -> None:
    """Each run writes the table anew, but never over a file of the user's."""
    path, header = output / SUMMARY_NAME, ",".join(entry.name for entry in fields(Outcome))
    if path.exists() and not path.read_text("utf-8-sig", errors="replace").startswith(header):
        raise FlowError(f"{path} exists and is not flowinfer's; choose another place, or add --overwrite")
