"""The record by which a cohort knows that a scan is done. It appears and goes together with the result's files."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowinfer.runtime.cli.job import Job
from flowinfer.runtime.settings.merging import merge_settings
from flowinfer.runtime.writers.folder import cohort_record_name, read_cohort_record

RECORD_VERSION = 1
SAMPLE_BYTES = 2**16


class CohortRecord:
    def __init__(self, job: Job) -> None:
        self._path = job.folder / cohort_record_name(job.label)
        self._stated = {"format_version": RECORD_VERSION, "fingerprint": _fingerprint(job)}
        self._content = _content_sample(job)
        self._earlier = read_cohort_record(self._path)
        self._files = [job.folder / name for name in self._earlier.get("files", ())]

    @property
    def is_current(self) -> bool:
        """Whether the folder's result was made from this job's scan and settings."""
        if not self._files or not self._stated.items() <= self._earlier.items():
            return False
        if "content" in self._earlier:
            return bool(self._earlier["content"] == self._content)
        # Release 0.1.0 left its record in place when another run replaced the files.
        written_ns = self._path.stat().st_mtime_ns
        return all(file.stat().st_mtime_ns <= written_ns for file in self._files if file.exists())

    @property
    def has_all_files(self) -> bool:
        return all(file.exists() for file in self._files)

    @property
    def figures(self) -> dict[str, Any]:
        return dict(self._earlier["figures"])

    def write(self, staged: Path, places: Sequence[str], figures: dict[str, Any]) -> None:
        """Put a new record beside the ``staged`` files, which lie in the subfolders ``places``."""
        files = [path.relative_to(staged).as_posix() for place in places for path in sorted((staged / place).iterdir())]
        record = self._stated | {"content": self._content, "files": files, "figures": figures}
        (staged / self._path.name).write_text(json.dumps(record))


def _fingerprint(job: Job) -> str:
    """Return a hash of the settings and gadgets, and of the size and time of every file that the job reads."""
    assert job.source
    settings = merge_settings(job.absolute().choices, job.chain.settings if job.chain else None).stated()
    files = [job.source, *(Path(value) for value in settings.values() if isinstance(value, str | Path))]
    if job.label:
        files += [job.source.with_name(name) for name in ("params.csv", "coilmap.mat", "segmask.mat")]
    states = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    gadgets = [job.chain.links] if job.chain else []
    described = (states, sorted(settings.items()), sorted(job.formats), job.measurement, *gadgets)
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _content_sample(job: Job) -> str:
    """Return a hash of a few parts of the scan. Scans of one protocol, out of an archive, may share size and time."""
    assert job.source
    digest = hashlib.sha256()
    if job.source.is_file():
        size = job.source.stat().st_size
        with job.source.open("rb") as file:
            for quarter in range(4):
                file.seek(quarter * size // 4)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
