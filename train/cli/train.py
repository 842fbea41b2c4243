"""``flow-train``."""

import os
from pathlib import Path
from typing import Any

import click

from flowinfer.runtime.cli.command_line import Command, reading_options
from flowinfer.runtime.settings import SETTING_NAMES
from flowinfer.runtime.system.atomic import check_writable

SCANS = "a file, a folder of scans or challenge cases, or simulator. May be repeated."


def _list_recipes(context: click.Context, option: click.Parameter, is_wanted: bool) -> None:
    if not is_wanted:
        return
    from flowinfer.train.recipe import shipped_recipes

    for name, path in shipped_recipes().items():
        summary = path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        click.echo(f"{name:<17}{summary}")
    context.exit()


@click.command(cls=Command)
@click.argument("recipe")
@click.option("-o", "--output", metavar="FILE", type=Path, help="The checkpoint. Default: runs/RECIPE.pt.")
@click.option("--data", metavar="PATH", multiple=True, help=f"Fully sampled scans: {SCANS}")
@click.option(
    "--self-supervised", "self_supervised_data", metavar="PATH", multiple=True, help=f"Undersampled scans: {SCANS}"
)
@click.option("--validation", "validation_data", metavar="PATH", multiple=True, help=f"Either kind: {SCANS}")
@click.option("--start-from", metavar="CHECKPOINT", help="A shipped model's name, or a file.")
@click.option(
    "--rate",
    "rates",
    metavar="R",
    type=click.FloatRange(1, 1000),
    multiple=True,
    help="Train for this R. May be repeated.",
)
@click.option("--seed", type=click.IntRange(0), help="The random seed of the first weights and the examples.")
@click.option("--steps", type=click.IntRange(1), help="The total number of steps. A larger one extends a run.")
@click.option("--ship", metavar="FILE", type=Path, help="Also write a small copy, without the optimisers' state.")
@click.option("--overwrite", is_flag=True, help="Let --ship replace a file.")
@click.option(
    "--list", is_flag=True, is_eager=True, expose_value=False, callback=_list_recipes, help="List the shipped recipes."
)
@click.option("--measurement", metavar="N", type=click.IntRange(1), help="Which one, in files that hold several.")
@reading_options
def main(
    recipe: str,
    output: Path | None,
    steps: int | None,
    ship: Path | None,
    overwrite: bool,
    rates: tuple[float, ...],
    **keys: Any,
) -> None:
    """Train a model by RECIPE: a shipped one by name, or a TOML file. An unfinished run carries on where it stopped.

    Options replace the recipe's keys. For several GPUs or machines: torchrun --no-python ... flow-train RECIPE
    """
    from flowinfer.train.checkpoints.checkpoint import load_checkpoint, save_checkpoint
    from flowinfer.train.fitting.loop import train
    from flowinfer.train.recipe import load_recipe

    output = output or Path("runs") / f"{Path(recipe).stem}.pt"
    check_writable([output], overwrite=True)
    if ship:
        check_writable([ship], overwrite=overwrite)
    given = {name: str(value) if isinstance(value, Path) else value for name, value in keys.items()}
    given = {name: value for name, value in given.items() if value not in (None, ())}
    reading = {name: given.pop(name) for name in ("settings", "measurement", *SETTING_NAMES) if name in given}
    loaded = load_recipe(recipe, **given)
    loaded = loaded.model_copy(update={"reading": loaded.reading | reading})
    if recipe == "self-supervised" and not loaded.self_supervised_data:
        raise click.UsageError("add your scans with --self-supervised PATH")
    train(loaded.with_rates(rates) if rates else loaded, output, click.echo, steps=steps)
    if os.environ.get("RANK", "0") == "0":
        if ship:
            save_checkpoint(load_checkpoint(output).without_progress(), ship)
        click.echo(f"{output} is trained; next: flow-export {output} -o {output.with_suffix('.onnx')}")
