"""``flow-train``."""

from pathlib import Path

import click

from flowinfer.runtime.atomic import check_writable
from flowinfer.runtime.command_line import Command


@click.command(cls=Command)
@click.argument("recipe")
@click.option("-o", "--output", metavar="FILE", type=Path, help="The checkpoint. Default: runs/RECIPE.pt.")
def main(recipe: str, output: Path | None) -> None:
    """Train a model by RECIPE: default, fine-tune or a TOML file. An unfinished run carries on where it stopped."""
    from flowinfer.train.loop import train
    from flowinfer.train.recipe import load_recipe

    output = output or Path("runs") / f"{Path(recipe).stem}.pt"
    check_writable([output], overwrite=True)
    train(load_recipe(recipe), output, click.echo)
    click.echo(f"{output} is trained; next: flow-export {output} -o {output.with_suffix('.onnx')}")
