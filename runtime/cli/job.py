"""One input of ``flow-infer``, from its file to its results. Light on imports until it runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flowinfer.runtime.settings import Settings
from flowinfer.runtime.system.atomic import check_writable
from flowinfer.runtime.writers.outputs import output_paths, write_outputs

if TYPE_CHECKING:
    from flowinfer.runtime.cli.scan_summary import Summary
    from flowinfer.runtime.data.result import Result
    from flowinfer.runtime.settings.merging import Choices
    from flowinfer.runtime.steps.base import Progress

SERIES_FOLDERS = ("slice-*", "set-*", "contrast-*", "repetition-*")


@dataclass(frozen=True)
class Job:
    source: Path | None
    """None stands for standard input."""
    folder: Path
    formats: list[str]
    saved: Settings
    """These come from a settings file."""
    options: Settings
    measurement: int | None = None
    overwrite: bool = False

    @property
    def choices(self) -> "Choices":
        from flowinfer.runtime.settings.merging import Choices

        return Choices(self.saved, options=self.options)

    def absolute(self) -> "Job":
        """Return the same job for a process with another working directory."""
        source = self.source.absolute() if self.source else None
        return replace(self, source=source, folder=self.folder.absolute(), options=self.options.relative_to(Path.cwd()))

    def check_free(self) -> None:
        folders = [self.folder, *(folder for pattern in SERIES_FOLDERS for folder in self.folder.glob(pattern))]
        check_writable(
            [path for folder in folders for path in output_paths(folder, self.formats)], overwrite=self.overwrite
        )

    def run(
        self,
        progress: "Progress | None" = None,
        before_writing: Callable[[], None] = lambda: None,
        *,
        replaces: bool = False,
    ) -> tuple[list["Result"], list[Path]]:
        if not replaces:
            self.check_free()
        from flowinfer.runtime.chain import Chain
        from flowinfer.runtime.readers.sources import open_scan

        with open_scan(self.source or sys.stdin.buffer, self.measurement) as scan:
            results = Chain().run(scan, self.choices, progress)
        before_writing()
        return results, write_outputs(results, self.folder, self.formats, overwrite=self.overwrite or replaces)

    def inspect(self) -> "Summary":
        from flowinfer.runtime.cli.scan_summary import summarise
        from flowinfer.runtime.readers.sources import open_scan

        with open_scan(self.source or sys.stdin.buffer, self.measurement) as scan:
            return summarise(scan, self.choices)
