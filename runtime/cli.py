"""``flow-infer``."""

import sys
import time
from pathlib import Path
from typing import Any

import click

from flowinfer.runtime.atomic import check_writable
from flowinfer.runtime.command_line import Command, one_line_errors, setting_options
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.outputs import DEFAULT_FORMATS, FORMATS, output_paths, write_outputs
from flowinfer.runtime.settings import Settings

STANDARD_INPUT = Path("-")


@click.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option(
    "-o", "--output", metavar="DIR", required=True, type=Path, help="With several inputs, each gets a folder in it."
)
@setting_options()
@click.option(
    "--format",
    "formats",
    metavar="LIST",
    default=DEFAULT_FORMATS,
    show_default=True,
    help=f"Any of {','.join(FORMATS)}.",
)
@click.option("--overwrite", is_flag=True, help="Replace existing results.")
@click.version_option(package_name="flowinfer")
def main(inputs: tuple[Path, ...], output: Path, formats: str, overwrite: bool, **settings: Any) -> None:
    """Reconstruct velocity maps from ISMRMRD raw data: HDF5 files, MRD streams, or - for standard input."""
    Settings().updated(settings)
    output_paths(output, formats)
    failed = False
    for source, folder in _folders(inputs, output):
        try:
            with one_line_errors():
                check_writable(output_paths(folder, formats).values(), overwrite=overwrite)
                _infer(source, folder, formats, settings)
        except click.ClickException as error:
            click.echo(f"Error: {click.format_filename(source)}: {error.message}", err=True)
            failed = True
    sys.exit(int(failed))


def _folders(inputs: tuple[Path, ...], output: Path) -> list[tuple[Path, Path]]:
    """Each input with the folder of its results: named by its stem, or by its own folder if the stems repeat."""
    if len(inputs) == 1:
        return [(inputs[0], output)]
    for names in ([path.stem for path in inputs], [f"{path.resolve().parent.name}-{path.stem}" for path in inputs]):
        if len({name.casefold() for name in names}) == len(names):
            return [(path, output / name) for path, name in zip(inputs, names, strict=True)]
    raise FlowError("two inputs have the same name, so their results would share a folder; run them separately")


def _infer(source: Path, folder: Path, formats: str, settings: dict[str, Any]) -> None:
    started = time.perf_counter()
    from rich.console import Console
    from rich.progress import Progress

    from flowinfer.runtime.chain import reconstruct

    timings_s = {"start": time.perf_counter() - started}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("reading", total=None)
        result = reconstruct(
            sys.stdin.buffer if source == STANDARD_INPUT else source,
            progress=lambda done, total: bar.update(task, description="solving", completed=done, total=total),
            **settings,
        )
    solved = time.perf_counter()
    paths = write_outputs(result, folder, formats)
    timings_s |= result.timings_s | {"write": time.perf_counter() - solved}

    about = result.attributes
    for kind, lines in (("Note", about["notes"]), ("Warning", about["warnings"])):
        for line in lines:
            click.echo(f"{kind}: {line}", err=True)
    click.echo(
        f"{', '.join(map(click.format_filename, paths))}: (V, T, Z, Y, X) = {result.images.shape}, "
        f"R = {about['rate']:.1f}, {about['model']} on {about['engine']}, data residual {about['data_residual']:.3f}"
    )
    parts = ", ".join(f"{activity} {seconds:.1f}" for activity, seconds in timings_s.items())
    click.echo(f"Time: {time.perf_counter() - started:.1f} s ({parts})")
