"""The step that lets a server keep files."""

from collections.abc import Iterator
from pathlib import Path

from flowinfer.runtime.data.provenance import new_scan_id
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import explained
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.runtime.system.atomic import PARTIAL
from flowinfer.runtime.writers.faults import MissingFormatsError
from flowinfer.runtime.writers.folder import tidy
from flowinfer.runtime.writers.formats import DEFAULT_FORMATS, format_names
from flowinfer.runtime.writers.outputs import write_outputs


class WriteFiles(Step):
    """For a server's chain: also write each result into a new folder in ``folder``, which only its owner can read."""

    takes = gives = Result
    activity = "write"

    def __init__(self, context: Context, *, folder: Path, format: str = DEFAULT_FORMATS) -> None:
        super().__init__(context)
        self._parent, self._formats = folder.expanduser(), format_names(format)
        self._folder: Path | None = None

    def process(self, result: Result) -> Iterator[Result]:
        if self._folder is None:
            with explained("cannot make a folder for the result's files", OSError):
                self._folder = self._new_folder(result.provenance.scan_id or new_scan_id())
                # No run returns to the folder of a scan during which the server was killed.
                for pattern in (f"*/{PARTIAL}*/", f"*/*-*/{PARTIAL}*/"):
                    for leftover in list(self._parent.glob(pattern)):
                        tidy(leftover.parent)
        try:
            folder = self._folder / result.series_name
            write_outputs(result.remarked(self.context.remarks), folder, self._formats, keep_finished=True)
        except MissingFormatsError as error:
            result = result.warned(str(error))
        yield result.noted(f"the files are in the folder {self._folder.name}")

    def _new_folder(self, scan_id: str) -> Path:
        """Name it by the scan's id, with a number if the scan has been written before."""
        folder, number = self._parent / scan_id, 1
        while folder.exists():
            number += 1
            folder = self._parent / f"{scan_id}-{number}"
        folder.mkdir(0o700, parents=True)
        return folder
