"""``flow-export``."""

from pathlib import Path

import click

from flowinfer.runtime.atomic import check_writable
from flowinfer.runtime.command_line import Command
from flowinfer.runtime.errors import FlowError


@click.command(cls=Command)
@click.argument("checkpoint")
@click.option("-o", "--output", metavar="MODEL.onnx", required=True, type=Path)
@click.option("--overwrite", is_flag=True, help="Replace an existing file.")
def main(checkpoint: str, output: Path, overwrite: bool) -> None:
    """Export CHECKPOINT (a file from flow-train, or default) to ONNX, and verify it against PyTorch."""
    if output.suffix.lower() != ".onnx":
        raise FlowError("the output's name must end in .onnx, or flow-infer --model would not take it")
    check_writable([output], overwrite=overwrite)
    from flowinfer.export.export_model import export_model
    from flowinfer.train.checkpoint import load_checkpoint

    for case, error in export_model(load_checkpoint(checkpoint), output).items():
        click.echo(f"{case}: differs from PyTorch by {error:.1e}")
    click.echo(f"Wrote {output}")
