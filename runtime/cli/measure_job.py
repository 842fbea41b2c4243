"""One run of ``flow-measure``: what to measure in each result, and the files that record it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from flowinfer.runtime.cli.measure_inputs import Point, read_mask
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.flow.field import FlowField
from flowinfer.runtime.flow.flow_curve import DEFAULT_RADIUS_MM, flow_through_plane, vessels_in_mask
from flowinfer.runtime.flow.vessels import Vessel, find_vessels
from flowinfer.runtime.system.atomic import atomic_path, check_writable
from flowinfer.runtime.writers import flow_table
from flowinfer.runtime.writers.faults import explanation
from flowinfer.runtime.writers.flow_h5 import read_result
from flowinfer.runtime.writers.vessel_picture import describe, write_vessel_picture

LONGEST_FILE_STEM = 80


@dataclass(frozen=True)
class Failure:
    name: str
    reason: str


@dataclass(frozen=True)
class Request:
    """Where to measure. With neither points nor a mask, that is in every vessel."""

    points: Sequence[Point]
    radius_mm: float | None
    normal: Sequence[float] | None
    mask_path: Path | None
    snap: bool

    @property
    def is_automatic(self) -> bool:
        return not self.points and not self.mask_path

    def measure(self, scan: str, result: Result) -> Sequence[Vessel | Failure]:
        mask = read_mask(self.mask_path, result) if self.mask_path else None
        if not self.points:
            return find_vessels(result) if mask is None else vessels_in_mask(result, mask, self.normal)
        field = FlowField.of(result)
        outcomes: list[Vessel | Failure] = []
        for point in (point for point in self.points if point.lies_in(scan)):
            radius_mm = (self.radius_mm or DEFAULT_RADIUS_MM) if point.radius_mm is None else point.radius_mm
            normal = point.normal or self.normal
            try:
                flow = flow_through_plane(
                    result, point.position_mm, radius_mm, normal, mask, snap=self.snap, field=field
                )
                outcomes.append(Vessel.at(point.name, flow))
            except FlowError as error:
                outcomes.append(Failure(point.name, str(error)))
        return outcomes


@dataclass(frozen=True)
class Outputs:
    table: Path | None
    stem: str | None
    """The start of the names of each measurement's curve, numbers and picture."""
    overwrite: bool


def run(results: Mapping[str, Path], request: Request, outputs: Outputs) -> int:
    """Measure, print and write, and return the number of failures. One of many costs only its own row."""
    for point in request.points:
        if not any(point.lies_in(scan) for scan in results):
            raise FlowError(f"the points name the scan {quoted(point.scan)}, which is not among the results")
    rows, failures = [], 0
    outdated = _files_of_table(outputs.table) if outputs.table else set()
    with ExitStack() as pending:

        def staged(path: Path) -> Path:
            """Every file takes its place at the end, so an error leaves none of them."""
            check_writable([path], overwrite=outputs.overwrite)
            outdated.discard(path)
            return pending.enter_context(atomic_path(path))

        # The table is staged first, so it appears after the pictures that it names.
        table = staged(outputs.table) if outputs.table else None
        for scan, result, outcome, is_alone in _outcomes(results, request):
            if isinstance(outcome, Failure):
                click.echo(f"Not measured: {scan} {outcome.name}: {outcome.reason}", err=True)
                rows.append(flow_table.failure_row(scan, outcome.name, outcome.reason))
                failures += 1
                continue
            assert result is not None
            _print(scan, outcome, in_full=is_alone)
            if outputs.stem:
                stem = outputs.stem if is_alone else f"{outputs.stem}-{_file_stem(outcome.name)}"
                flow_table.write_curve(outcome.flow, staged(Path(f"{stem}.csv")))
                flow_table.write_summary(outcome.flow, staged(Path(f"{stem}-summary.csv")))
                write_vessel_picture(result, outcome, staged(Path(f"{stem}.png")))
            if outputs.table:
                name = f"{len(rows) + 1}-{_file_stem(f'{Path(scan).name} {outcome.name}')}.png"
                picture = _picture_folder(outputs.table) / name
                write_vessel_picture(result, outcome, staged(picture))
                flow_table.write_curve(outcome.flow, staged(picture.with_suffix(".csv")))
                rows.append(flow_table.vessel_row(scan, outcome, f"{picture.parent.name}/{name}"))
        if table:
            flow_table.write_table(rows, table)
    for path in outdated:
        path.unlink(missing_ok=True)
    return failures


def _outcomes(
    results: Mapping[str, Path], request: Request
) -> Iterator[tuple[str, Result | None, Vessel | Failure, bool]]:
    """Yield each measurement with its scan, its result, and whether it is the only one that was asked for."""
    for scan, path in results.items():
        try:
            result = read_result(path)
            outcomes = request.measure(scan, result)
        except Exception as error:  # A fault on one scan must not cost the others.
            if len(results) == 1:
                raise
            yield scan, None, Failure("", explanation(error)), False
            continue
        is_alone = len(results) == len(outcomes) == 1 and not request.is_automatic
        if is_alone and isinstance(outcomes[0], Failure):
            raise FlowError(outcomes[0].reason)
        if not outcomes:
            click.echo(f"{scan}: {'no vessel found' if request.is_automatic else 'no point given'}", err=True)
        for outcome in outcomes:
            yield scan, result, outcome, is_alone


def _print(scan: str, vessel: Vessel, *, in_full: bool) -> None:
    if in_full:
        for name, value in flow_table.flow_numbers(vessel.flow).items():
            click.echo(f"{name}: {value:.3f}")
    else:
        place = ",".join(str(round(value)) for value in vessel.flow.centre_mm)
        click.echo(f"{click.format_filename(scan)}, {vessel.name} at {place}: {describe(vessel.flow)}")
    for warning in vessel.flow.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _file_stem(text: str) -> str:
    return "-".join(re.findall(r"\w+", text)).encode()[-LONGEST_FILE_STEM:].decode(errors="ignore")


def _picture_folder(table: Path) -> Path:
    return table.with_name(f"{table.stem}-vessels")


def _files_of_table(table: Path) -> set[Path]:
    """Return the pictures and curves that an earlier table names, which must not stay beside a new one."""
    if not table.is_file():
        return set()
    with explained(f"cannot read {table}", csv.Error), table.open(encoding="utf-8", errors="replace") as file:
        names = [Path(row.get("picture") or "").name for row in csv.DictReader(file)]
    pictures = [_picture_folder(table) / name for name in names if name.endswith(".png")]
    return {*pictures, *(picture.with_suffix(".csv") for picture in pictures)}
