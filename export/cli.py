"""``flow-export``."""

from contextlib import ExitStack
from pathlib import Path

import click

from flowinfer.runtime.cli.command_line import Command
from flowinfer.runtime.errors import FlowError, quoted
from flowinfer.runtime.settings import split_list
from flowinfer.runtime.system.atomic import atomic_path, check_writable


@click.command(cls=Command)
@click.argument("checkpoint")
@click.option("-o", "--output", metavar="MODEL.onnx", type=Path, help="The file to write.")
@click.option(
    "--half", is_flag=True, help="Half-precision convolutions, if the velocities change by under 0.5% of VENC."
)
@click.option("--tensorrt", is_flag=True, help="Also build MODEL.engine, with a record in MODEL.engine.json.")
@click.option("--max-size", metavar="LIST", help="Raise TensorRT's limits, such as frames=100,lines=256.")
@click.option("--tf32", is_flag=True, help="Let TensorRT round the inputs of products to 10 bits.")
@click.option("--inspect", is_flag=True, help="Describe a checkpoint, an .onnx or an .engine file, and write nothing.")
@click.option("--plot", metavar="FILE.png", type=Path, help="Draw the filters and potentials of a CLEAR checkpoint.")
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(
    checkpoint: str,
    output: Path | None,
    half: bool,
    tensorrt: bool,
    max_size: str | None,
    tf32: bool,
    inspect: bool,
    plot: Path | None,
    overwrite: bool,
) -> None:
    """Export CHECKPOINT to ONNX, and verify it against PyTorch.

    CHECKPOINT is a shipped model's name, a file from flow-train, or one from the code of FlowVN, CLEAR, FlowMoDL,
    JSSL-VN or C+Mag.
    """
    if not (output or inspect or plot):
        raise click.UsageError("add -o MODEL.onnx, or --inspect")
    if (max_size or tf32) and not tensorrt:
        raise click.UsageError("--max-size and --tf32 go with --tensorrt")
    if inspect:
        from flowinfer.export.inspection import describe

        for name, value in describe(checkpoint).items():
            click.echo(f"{name}: {value}")
        return
    if plot:
        check_writable([plot], overwrite=overwrite)
        from flowinfer.export.clear_plot import write_clear_plot

        write_clear_plot(checkpoint, plot)
        click.echo(f"Wrote {plot}")
    if output:
        _export(checkpoint, output, half, _sizes(max_size or "") if tensorrt else None, tf32, overwrite)


def _export(name: str, output: Path, half: bool, max_sizes: dict[str, int] | None, tf32: bool, overwrite: bool) -> None:
    """An engine is built unless ``max_sizes`` is None."""
    if output.suffix.lower() != ".onnx":
        raise FlowError("the output's name must end in .onnx, or flow-infer --model would not take it")
    paths = [output] if max_sizes is None else [output, output.with_suffix(".engine")]
    check_writable(paths, overwrite=overwrite)
    from flowinfer.export.export_model import build_engine, export_model
    from flowinfer.runtime.engines import plans
    from flowinfer.runtime.engines.model import OnnxModel
    from flowinfer.train.checkpoints.checkpoint import load_checkpoint

    if max_sizes is not None:
        plans.load_library()
    graph, differences = export_model(load_checkpoint(name), half=half)
    for case, difference in differences.items():
        click.echo(f"{case}: differs from PyTorch by {difference}")
    with ExitStack() as pending:
        pending.enter_context(atomic_path(output)).write_bytes(graph)
        if max_sizes is not None:
            plan, record, has_run = build_engine(OnnxModel(graph, output.name), max_sizes, tf32=tf32)
            plans.write_plan(plan, record, paths[1])
            state = (
                "it passes the self-check" if has_run else "with no GPU here it has not run; it is checked at first use"
            )
            click.echo(f"Built with {record.library}; {state}")
    click.echo(f"Wrote {', '.join(map(click.format_filename, paths))}")


def _sizes(text: str) -> dict[str, int]:
    from flowinfer.runtime.engines.profiles import AXIS_NAMES

    axes = {name: axis for axis, name in AXIS_NAMES.items()}
    items = [item.lower().partition("=") for item in split_list(text.replace(" ", ""))]
    if not all(name in axes and size.isdecimal() and int(size) <= 2048 for name, _, size in items):
        raise FlowError(f"--max-size takes NAME=SIZE up to 2048, with the names {', '.join(axes)}; got {quoted(text)}")
    return {axes[name]: int(size) for name, _, size in items}
