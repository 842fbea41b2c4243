"""``flow-eval``."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from flowinfer.runtime.cli.command_line import Command, reading_options
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.inputs import find_scans
from flowinfer.runtime.settings import CG_SENSE, ENGINES, LLR, ZERO_FILLED, Settings, installed_models, split_list
from flowinfer.runtime.system.atomic import atomic_path, check_writable
from flowinfer.train.simulation.protocol import Pattern

FILES = ("scores.csv", "table.md", "curves.png")


def _rates(text: str) -> list[float]:
    rates = [float(item) for item in split_list(text)]
    if not rates or not all(1 <= rate <= 1000 for rate in rates):
        raise ValueError("expected rates from 1 to 1000, such as 10,30,50")
    return rates


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("cases", metavar="CASE...", nargs=-1, required=True, type=Path)
@click.option("-o", "--output", metavar="DIR", required=True, type=Path)
@click.option(
    "--model",
    "names",
    metavar="LIST",
    multiple=True,
    default=["default,zero-filled"],
    help="Names, .onnx files and checkpoints, with commas between them. May be repeated.",
)
@click.option("--rates", metavar="LIST", default="10,30,50", type=_rates, help="For fully sampled cases.")
@click.option("--pattern", default=Pattern.KT_GAUSSIAN.value, type=click.Choice([pattern.value for pattern in Pattern]))
@click.option("--seed", default=0, type=click.IntRange(0), help="Of the sampling.")
@click.option("--engine", default="auto", type=click.Choice(["auto", *ENGINES]))
@click.option("--pytorch", is_flag=True, help="Run shipped models from their checkpoints, on CUDA if there is a GPU.")
@click.option("--as-published", is_flag=True, help="Like --pytorch, with a paper's own solver: nmAPG for CLEAR.")
@reading_options
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(
    cases: tuple[Path, ...],
    output: Path,
    names: tuple[str, ...],
    rates: list[float],
    pattern: str,
    seed: int,
    engine: str,
    pytorch: bool,
    as_published: bool,
    overwrite: bool,
    **reading: Any,
) -> None:
    """Score and compare models. A CASE is a fully sampled ISMRMRD file or challenge case, a scan from flow-simulate
    with its truth beside it, or a folder of them."""
    check_writable([*(output / name for name in FILES), *output.glob("case-*-R*.png")], overwrite=overwrite)
    paths = [scan for path in cases for scan in find_scans(path, prefer_full=True)]
    from flowinfer.train.evaluation import report
    from flowinfer.train.evaluation.cases import ScoredCase

    models = _models(names, engine, in_pytorch=pytorch or as_published, as_published=as_published)
    rows = []
    for number, path in enumerate(paths, 1):
        try:
            case = ScoredCase.from_file(path, click.format_filename(path), **reading)
            scans = list(case.undersampled(rates, Pattern(pattern), seed))
        except FlowError as error:
            click.echo(f"Error: {click.format_filename(path)}: {error}", err=True)
            continue
        comparison = report.Comparison(case)
        for rate, scan in scans:
            slices = {}
            for name, (model, own_engine) in models.items():
                try:
                    images, scores = case.score(scan, model, own_engine)
                except FlowError as error:
                    click.echo(f"Error: {case.name}, R = {rate:g}, {name}: {error}", err=True)
                    rows.append(report.Row(case.name, rate, name, {}, str(error)))
                    continue
                click.echo(f"{case.name}, R = {rate:g}, {name}: {scores['Seconds']:.1f} s")
                slices[name] = comparison.cut(images)
                rows.append(report.Row(case.name, rate, name, scores))
            with atomic_path(output / f"case-{number}-R{rate:g}.png") as partial:
                comparison.write(slices, f"case {number}, R = {rate:g}", partial)
    if rows:
        table = report.markdown_table(rows)
        with (
            atomic_path(output / FILES[0]) as scores_path,
            atomic_path(output / FILES[1]) as table_path,
            atomic_path(output / FILES[2]) as curves_path,
        ):
            report.write_rows(rows, scores_path)
            table_path.write_text(table, "utf-8")
            report.write_curves(rows, curves_path)
        click.echo(table)
    has_every_case = len({row.case for row in rows}) == len(set(paths))
    sys.exit(0 if has_every_case and not any(row.failure for row in rows) else 1)


def _models(lists: Sequence[str], engine: str, *, in_pytorch: bool, as_published: bool) -> dict[str, tuple[Any, str]]:
    """Return each model with its engine. Methods without training run on the CPU whatever the others do."""
    from flowinfer.runtime.steps.reconstruct import Reconstruct
    from flowinfer.train.checkpoints.torch_engine import TorchModel

    models: dict[str, tuple[Any, str]] = {}
    names: list[str] = []
    for text in lists:  # A file's name may hold a comma.
        names += [text] if Path(text).is_file() else [item.strip() for item in text.split(",")]
    for name in names:
        is_checkpoint = Path(name).suffix.lower() not in ("", ".onnx")
        if name in (CG_SENSE, LLR, ZERO_FILLED):
            models[name] = name, "cpu"
        elif is_checkpoint or (in_pytorch and name in installed_models()):
            in_torch = TorchModel(name, as_published=as_published)
            models[name] = in_torch, in_torch.device_for(engine)
        else:
            models[name] = name, engine
        model, own_engine = models[name]
        Reconstruct.warm(Settings().updated({"model": model, "engine": own_engine}))
    return models
