"""``flow-infer``."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from flowinfer.runtime.cli.command_line import Command, one_line_errors, setting_options
from flowinfer.runtime.cli.job import Job
from flowinfer.runtime.errors import FlowError, first_line, unforeseen
from flowinfer.runtime.readers.inputs import case_label, find_scans, skipped_files
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.system.atomic import atomic_path, check_writable
from flowinfer.runtime.writers.formats import DEFAULT_FORMATS, FORMATS, format_names

STANDARD_INPUT = Path("-")
PIXELS_PER_POINT = 6
"""In the picture of the sampling, each point of k-space is this many pixels wide."""


@click.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option(
    "-o", "--output", metavar="DIR", type=Path, help="The folder for the result, or for a folder of each scan."
)
@click.option("--format", "formats", metavar="LIST", help=f"Any of {', '.join(FORMATS)}. Default: {DEFAULT_FORMATS}.")
@click.option("--inspect", is_flag=True, help="Only say what the scan holds and lacks; with -o, draw its sampling.")
@click.option("--settings", "settings_file", metavar="FILE.toml", type=Path, help="Saved values of the options below.")
@click.option("--chain", "chain_name", metavar="FILE.xml", help="A site's chain of gadgets, or a shipped one's name.")
@setting_options()
@click.option(
    "--measurement",
    metavar="N",
    type=click.IntRange(1),
    help="Which one, in a file that holds several. Default: the flow scan.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Share the scans among the workers of a Dask cluster.")
@click.option("--overwrite", is_flag=True, help="Replace the result that the folder holds, in all its formats.")
@click.option("--verbose", is_flag=True, help="Show the traceback of an error, as for a site's own gadget.")
def main(
    inputs: tuple[Path, ...],
    output: Path | None,
    formats: str | None,
    inspect: bool,
    settings_file: Path | None,
    chain_name: str | None,
    measurement: int | None,
    scheduler: str | None,
    overwrite: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Reconstruct velocity maps.

    An INPUT is an ISMRMRD file (HDF5 or stream), a Siemens twix file, a case of the CMRx4DFlow challenge, a folder that
    holds any of them, or - for standard input. A run of several scans carries on where it stopped.

    \b
      flow-infer scan.h5 --inspect
      flow-infer scan.h5 -o result --venc 150 --directions read,phase,slice
    """
    if output is None and not inspect:
        raise click.UsageError("add -o DIR, or --inspect")
    from flowinfer.runtime.settings.file import read_settings_file

    saved, chosen = read_settings_file(settings_file), Settings().updated(options)
    names = format_names(formats if formats is not None else saved.formats or DEFAULT_FORMATS)
    chain = None
    if chain_name is not None:
        from flowinfer.runtime.chain_file import named_chain

        with _reporting(verbose):
            chain = named_chain(chain_name)
    scans = list(dict.fromkeys(scan for path in inputs for scan in find_scans(path)))
    for name, reason in skipped_files(inputs, scans, output):
        click.echo(f"Skipped: {click.format_filename(name)}: {reason}", err=True)
    if "submission" in names and not all(map(case_label, scans)):
        raise FlowError("--format submission is for challenge cases only")
    is_cohort = len(scans) > 1 or bool(scheduler)
    if is_cohort and STANDARD_INPUT in scans:
        raise FlowError("standard input can only be read on its own")
    folders = [output or Path()]
    if len(scans) > 1:
        from flowinfer.runtime.cli.cohort import result_folders

        folders = result_folders(scans, folders[0], by_case=names == ["submission"])
    sources = [None if scan == STANDARD_INPUT else scan for scan in scans]
    jobs = [
        Job(source, folder, names, saved.settings, chosen, measurement, overwrite, chain, verbose)
        for source, folder in zip(sources, folders, strict=True)
    ]
    if inspect:
        were_sorted = [_inspect(job, draw=output is not None) for job in jobs]
        sys.exit(0 if all(were_sorted) else 1)
    if is_cohort:
        sys.exit(0 if _run_cohort(jobs, output or Path(), scheduler) else 1)
    with _naming(jobs[0]):
        _run_one(jobs[0])


@contextmanager
def _reporting(verbose: bool) -> Iterator[None]:
    """End any error with one line, which with ``verbose`` follows its traceback."""
    try:
        with one_line_errors():
            yield
    except Exception as error:
        is_foreseen = isinstance(error, click.ClickException)
        if verbose:
            click.echo("".join(traceback.format_exception(error.__cause__ if is_foreseen else error)), err=True)
        if is_foreseen:
            raise
        advice = "" if verbose else "; --verbose shows where"
        raise click.ClickException(f"{unforeseen(error)}: {first_line(error)}{advice}") from error


@contextmanager
def _naming(job: Job) -> Iterator[None]:
    try:
        with _reporting(job.is_verbose):
            yield
    except click.ClickException as error:
        raise click.ClickException(f"{click.format_filename(job.source or '-')}: {error.message}") from error


def _run_one(job: Job) -> None:
    started = time.perf_counter()
    job.check_free()
    with _progress_bar() as report:
        results = job.solve(report)
    solved = time.perf_counter()
    from flowinfer.runtime.data.result import remarks_on_scan

    remarks = remarks_on_scan(results)
    for kind, lines in (("Note", remarks.notes), ("Warning", remarks.warnings)):
        for line in lines:
            click.echo(f"{kind}: {line}", err=True)
    for result in results:
        label = f"{result.series_name}: " if len(results) > 1 else ""
        solution = result.solution
        click.echo(
            f"{label}(V, T, Z, Y, X) = {result.images.shape}, R = {solution.rate:.1f}, "
            f"{solution.model} on {solution.engine}, data residual {solution.data_residual:.3f}"
        )
    names = dict.fromkeys(path.name for path in job.write(results))
    click.echo(f"Wrote {', '.join(names)} into {click.format_filename(job.folder)}")
    timings_s, now = results[0].timings_s, time.perf_counter()
    timings_s = {"start": solved - started - sum(timings_s.values())} | timings_s | {"write": now - solved}
    click.echo(
        f"Time: {now - started:.1f} s ({', '.join(f'{name} {seconds:.1f}' for name, seconds in timings_s.items())})"
    )


@contextmanager
def _progress_bar() -> Iterator[Any]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("reading", total=None)
        yield lambda done, total: bar.update(task, description="solving", completed=done, total=total)


def _run_cohort(jobs: Sequence[Job], output: Path, scheduler: str | None) -> bool:
    """Run the jobs, and return whether every scan has its results."""
    from flowinfer.runtime.cli import cohort

    check_writable([output / cohort.SUMMARY_NAME], overwrite=True)
    if not jobs[0].overwrite:
        cohort.require_own_summary(output)
    outcomes = {}
    for outcome in cohort.run_on_dask(jobs, scheduler) if scheduler else map(cohort.run_or_resume, jobs):
        outcomes[outcome.scan] = outcome
        name = click.format_filename(outcome.scan)
        click.echo(f"[{len(outcomes)}/{len(jobs)}] {name}: {outcome.status}")
        click.echo(outcome.traceback, err=True, nl=False)
        for line in outcome.messages:
            click.echo(f"{'Error' if outcome.status == 'failed' else 'Warning'}: {name}: {line}", err=True)
    ordered = [outcomes[str(job.source)] for job in jobs]
    path = cohort.write_summary(ordered, output)
    click.echo(f"\n{'Status':<12}{'Seconds':>8}{'R':>7}{'Residual':>10}{'Messages':>10}  Scan")
    for each in ordered:
        figures = f"{each.seconds:>8.1f}{each.rate or 0:>7.1f}{each.data_residual or 0:>10.3f}" if each.rate else ""
        click.echo(f"{each.status:<12}{figures:<25}{len(each.messages):>10}  {click.format_filename(each.scan)}")
    failed = sum(each.status == "failed" for each in ordered)
    click.echo(
        f"{len(jobs) - failed} of {len(jobs)} scans have results, {failed} failed; see {click.format_filename(path)}"
    )
    return not failed


def _inspect(job: Job, *, draw: bool) -> bool:
    """Describe a scan, and return whether its readouts could be sorted."""
    try:
        with _naming(job):
            if draw:
                check_writable([job.folder / "sampling.png"], overwrite=job.overwrite)
            summary = job.inspect()
            click.echo("\n".join([click.format_filename(job.source or "-"), *summary.lines]))
            click.echo("\n".join(f"Still needed: {line}" for line in summary.missing) or "Nothing more needs stating.")
            if summary.sampling and draw:
                from PIL import ImageOps
                from PIL.Image import Resampling

                from flowinfer.runtime.writers.sampling_picture import sampling_picture

                image, caption = sampling_picture(summary.sampling)
                with atomic_path(job.folder / "sampling.png") as partial:
                    ImageOps.scale(image, PIXELS_PER_POINT, Resampling.NEAREST).save(partial)
                click.echo(f"{click.format_filename(job.folder / 'sampling.png')}: {caption}")
            elif summary.sampling:
                click.echo("Add -o DIR for a picture of the sampling.")
    except click.ClickException as error:
        error.show()
        return False
    return summary.sampling is not None
