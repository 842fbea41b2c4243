"""One input of ``flow-infer``, from its file to its results. Light on imports until it runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flowinfer.runtime.cli.command_line import importing
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.runtime.settings import Origin, Settings
from flowinfer.runtime.writers.folder import require_room, result_files, tidy
from flowinfer.runtime.writers.outputs import load_writers, write_outputs

if TYPE_CHECKING:
    from flowinfer.runtime.chain import Chain
    from flowinfer.runtime.cli.scan_summary import Summary
    from flowinfer.runtime.data.result import Result
    from flowinfer.runtime.settings.merging import Choices
    from flowinfer.runtime.steps.base import Progress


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
    chain: "Chain | None" = None
    """None stands for the standard chain."""
    is_verbose: bool = False

    @property
    def choices(self) -> "Choices":
        from flowinfer.runtime.settings.merging import Choices

        return Choices(self.saved, options=self.options)

    def absolute(self) -> "Job":
        """Return the same job for a process with another working directory."""
        source = self.source.absolute() if self.source else None
        return replace(self, source=source, folder=self.folder.absolute(), options=self.options.relative_to(Path.cwd()))

    @property
    def label(self) -> str:
        """The sampling of a challenge case, which is empty for any other scan."""
        return case_label(self.source) if self.source else ""

    def check_free(self) -> None:
        """Refuse now what would be refused after the solve."""
        tidy(self.folder)
        require_room(self.folder, self.formats, result_files(self.folder, self.label), overwrite=self.overwrite)

    def solve(self, progress: "Progress | None" = None) -> list["Result"]:
        with importing():
            from flowinfer.runtime.engines.model import preload_model
            from flowinfer.runtime.settings.merging import merge_settings

            preload_model(merge_settings(self.choices, self.chain.settings if self.chain else Settings()).model)
            from flowinfer.runtime.chain import Chain, trace_of
            from flowinfer.runtime.readers.sources import open_scan

            load_writers(self.formats)
        source = self.source or sys.stdin.buffer
        with open_scan(source, self.measurement) as scan:
            return (self.chain or Chain()).run(scan, self.choices, progress, trace_of(source))

    def write(self, results: list["Result"], add_files: Callable[[Path], None] = lambda staged: None) -> list[Path]:
        return write_outputs(
            results,
            self.folder,
            self.formats,
            overwrite=self.overwrite,
            keep_other_formats=False,
            keep_finished=True,
            add_files=add_files,
        )

    def inspect(self) -> "Summary":
        """Describe the scan as the standard gadgets read it, with the settings of the chain."""
        with importing():
            from flowinfer.runtime.cli.scan_summary import summarise
            from flowinfer.runtime.readers.sources import open_scan

        saved = self.saved.with_parsed(self.chain.settings.stated(), Origin.CHAIN) if self.chain else self.saved
        with open_scan(self.source or sys.stdin.buffer, self.measurement) as scan:
            return summarise(scan, replace(self.choices, settings_file=saved))
