"""``flow-measure``."""

import csv
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowinfer.runtime.cli.command_line import POSITIVE, Command
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.settings import split_list
from flowinfer.runtime.system.atomic import atomic_path, check_writable

if TYPE_CHECKING:
    from flowinfer.runtime.data.result import Result
    from flowinfer.runtime.flow.flow_curve import Flow


def _numbers(text: str) -> list[float]:
    return [float(item) for item in split_list(text)]


@click.command(cls=Command)
@click.argument("result", metavar="FLOW.h5", type=Path)
@click.option("-o", "--output", metavar="NAME", type=Path, help="Write NAME.csv, NAME-summary.csv and NAME.png.")
@click.option("--point", metavar="L,P,S", type=_numbers, help="The centre of a disc, in patient coordinates (LPS mm).")
@click.option("--radius", metavar="MM", type=POSITIVE, help="Of the disc: a little more than the vessel's.")
@click.option(
    "--normal", metavar="L,P,S", type=_numbers, help="The direction of positive flow. Default: along the flow."
)
@click.option("--mask", "mask_path", metavar="FILE", type=Path, help="NIfTI, or .npy (Z, Y, X) or (T, Z, Y, X).")
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(
    result: Path,
    output: Path | None,
    point: list[float] | None,
    radius: float | None,
    normal: list[float] | None,
    mask_path: Path | None,
    overwrite: bool,
) -> None:
    """Measure the flow through a disc, through a mask in one slice, or through the part of a disc within a 3D mask."""
    if (point is None) != (radius is None) or (point is None and mask_path is None):
        raise click.UsageError("give --point with --radius, or --mask, or all three")
    stem = str(output).removesuffix(".csv")
    paths = [Path(stem + ending) for ending in (".csv", "-summary.csv", ".png")] if output else []
    check_writable(paths, overwrite=overwrite)
    from flowinfer.runtime.data.result import read_result
    from flowinfer.runtime.flow.flow_curve import flow_through_mask, flow_through_plane

    loaded = read_result(result / "flow.h5" if result.is_dir() else result)
    mask: Any = _read_mask(mask_path, loaded) if mask_path else None
    if point is not None and radius:
        flow = flow_through_plane(loaded, point, radius, normal, mask)
    else:
        flow = flow_through_mask(loaded, mask, normal)
    summary = flow.summary() | dict(zip(("normal_l", "normal_p", "normal_s"), flow.normal.tolist(), strict=True))
    with ExitStack() as pending:
        if paths:
            _write(flow, summary, *(pending.enter_context(atomic_path(path)) for path in paths))
    for line in loaded.attributes["warnings"] + ["the scan has no frame times, so there are no volumes"] * (
        not loaded.frame_ms
    ):
        click.echo(f"Warning: {line}", err=True)
    for name, value in summary.items():
        click.echo(f"{name}: {value:.3f}")


def _read_mask(path: Path, result: "Result") -> Any:
    import nibabel
    import numpy as np

    from flowinfer.runtime.writers.nifti import ras_affine

    with explained(
        f"cannot read the mask {path}", OSError, ValueError, EOFError, nibabel.filebasedimages.ImageFileError
    ):
        if path.suffix.lower() == ".npy":
            return np.load(path)
        # Segmentation tools may save it with its axes in another order.
        image, affine = nibabel.Nifti1Image.from_filename(path), ras_affine(result)
        orientations = (nibabel.io_orientation(each) for each in (image.affine, affine))
        image = image.as_reoriented(nibabel.orientations.ornt_transform(*orientations))
        if not np.allclose(image.affine, affine, atol=0.02):
            raise FlowError(f"the mask {path} is not on the grid of the result; draw it on its pcmra.nii.gz")
        return np.asarray(image.dataobj).T


def _write(flow: "Flow", summary: dict[str, float], curve_path: Path, summary_path: Path, plot_path: Path) -> None:
    from matplotlib.figure import Figure

    curve = zip(flow.times_ms, flow.flow_ml_s, flow.peak_velocities_cm_s, strict=True)
    for path, names, rows in (
        (curve_path, ("time_ms", "flow_ml_s", "peak_velocity_cm_s"), curve),
        (summary_path, summary, [summary.values()]),
    ):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names, *([f"{value:.6g}" for value in row] for row in rows)])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.plot(flow.times_ms if flow.times_ms.any() else range(len(flow.times_ms)), flow.flow_ml_s, marker="o")
    title = (
        "net {net_volume_ml:.1f} mL, backward {backward_volume_ml:.1f} mL ({regurgitant_fraction:.0%}), "
        "peak {peak_velocity_cm_s:.0f} cm/s"
    )
    xlabel = "time after the trigger (ms)" if flow.times_ms.any() else "frame"
    axes.set(xlabel=xlabel, ylabel="flow (mL/s)", title=title.format(**summary))
    figure.savefig(plot_path, dpi=120)
