"""The step that lets a server keep files."""

import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import explained
from flowinfer.runtime.steps.base import Context, Step
from flowinfer.runtime.writers.outputs import DEFAULT_FORMATS, format_names, write_outputs


class WriteFiles(Step):
    """For a server's chain: also write each result into a new folder in ``folder``, which only its owner can read."""

    takes = gives = Result
    activity = "write"

    def __init__(self, context: Context, *, folder: Path, format: str = DEFAULT_FORMATS) -> None:
        super().__init__(context)
        self._folder = folder.expanduser() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._formats = format_names(format)

    def process(self, result: Result) -> Iterator[Result]:
        with explained("cannot make a folder for the result's files", OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        write_outputs(result.remarked(self.context.remarks), self._folder / result.series_name, self._formats)
        yield result.noted(f"the files are in the folder {self._folder.name}")
