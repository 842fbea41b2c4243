"""``flow-measure``."""

from pathlib import Path

import click

from flowinfer.runtime.cli.command_line import POSITIVE, Command, importing
from flowinfer.runtime.settings import split_list
from flowinfer.runtime.system.atomic import check_writable


def _numbers(text: str) -> list[float]:
    return [float(item) for item in split_list(text)]


@click.command(cls=Command)
@click.argument("results", metavar="RESULT...", nargs=-1, required=True, type=Path)
@click.option("--table", metavar="FLOWS.csv", type=Path, help="Write a row and a picture for each scan and vessel.")
@click.option("-o", "--output", metavar="NAME", type=Path, help="Write NAME.csv, NAME-summary.csv and NAME.png.")
@click.option("--point", metavar="L,P,S", type=_numbers, help="Measure the vessel at this place, in LPS mm.")
@click.option("--points", "points_path", metavar="FILE.csv", type=Path, help="Points, with the columns vessel,l,p,s.")
@click.option("--radius", metavar="MM", type=POSITIVE, help="How far from a point to look for its vessel. Default: 15.")
@click.option("--no-snap", is_flag=True, help="Sum the plain disc of that radius, not the lumen.")
@click.option(
    "--normal", metavar="L,P,S", type=_numbers, help="The direction of positive flow. Default: along the flow."
)
@click.option("--mask", "mask_path", metavar="FILE", type=Path, help="A label for each vessel, as NIfTI or .npy.")
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(
    results: tuple[Path, ...],
    table: Path | None,
    output: Path | None,
    point: list[float] | None,
    points_path: Path | None,
    radius: float | None,
    no_snap: bool,
    normal: list[float] | None,
    mask_path: Path | None,
    overwrite: bool,
) -> None:
    """Measure the flow in every vessel, or at points, or in a mask.

    A RESULT is a flow.h5, or a folder with any number of results in it. Without --table or -o, the numbers are only
    printed.

    \b
      flow-measure results --table flows.csv
      flow-measure result --point -4,-34,15 -o ascending
    """
    has_points = point is not None or points_path is not None
    if point is not None and points_path:
        raise click.UsageError("give --point or --points, not both")
    if (radius or no_snap) and not has_points:
        raise click.UsageError("--radius and --no-snap need --point or --points")
    if normal is not None and not has_points and not mask_path:
        raise click.UsageError("--normal needs --point, --points or --mask")
    if point is not None and not radius and (no_snap or mask_path):
        raise click.UsageError("a disc needs its --radius")
    if table and (table.is_dir() or table.resolve() in {path.resolve() for path in (*results, points_path) if path}):
        raise click.UsageError("--table must name a file, and not one that is read")
    check_writable([table] if table else [], overwrite=overwrite)
    with importing():
        from flowinfer.runtime.cli.measure_inputs import Point, find_results, read_points
        from flowinfer.runtime.cli.measure_job import Outputs, Request, run

    found = find_results(results)
    if output and len(found) > 1:
        raise click.UsageError("-o serves one result; for several, give --table")
    points = read_points(points_path) if points_path else []
    if point is not None:
        points = [Point("point 1", point)]
    request = Request(points, radius, normal, mask_path, snap=not no_snap)
    stem = str(output).removesuffix(".csv") if output else None
    if failures := run(found, request, Outputs(table, stem, overwrite)):
        raise click.ClickException(f"{failures} of the measurements failed")
