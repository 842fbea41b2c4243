"""``flow-eval``."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from flowinfer.runtime.cli.command_line import Command, importing, reading_options, setting_options
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.inputs import find_scans
from flowinfer.runtime.settings import (
    CG_SENSE,
    ENGINES,
    LLR,
    SETTING_NAMES,
    SOLVING_SETTINGS,
    ZERO_FILLED,
    Settings,
    installed_models,
    split_list,
)
from flowinfer.runtime.system.atomic import check_writable
from flowinfer.train.evaluation.files import own_files
from flowinfer.train.simulation.protocol import Pattern

if TYPE_CHECKING:
    from flowinfer.train.evaluation.cases import Candidate
    from flowinfer.train.evaluation.runs import Evaluation

MAX_RATE = 1000
CORRECTIONS = set(SOLVING_SETTINGS) - {"model", "engine"}
SCORES, FLOW = "scores", "flow"


def _rates(text: str) -> list[float]:
    rates = [float(item) for item in split_list(text)]
    if not rates or not all(1 <= rate <= MAX_RATE for rate in rates):
        raise ValueError(f"expected rates from 1 to {MAX_RATE}, such as 10,30,50")
    return list(dict.fromkeys(rates))


def _percent(text: str | float) -> float:
    percent = float(str(text).removesuffix("%"))
    if not (math.isfinite(percent) and 0 < percent <= 100):
        raise ValueError("expected a percentage above 0, such as 5")
    return percent


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("cases", metavar="CASE...", nargs=-1, required=True, type=Path)
@click.option("-o", "--output", metavar="DIR", required=True, type=Path, help="The folder for the tables and pictures.")
@click.option(
    "--model",
    "names",
    metavar="LIST",
    multiple=True,
    default=["default,zero-filled"],
    help="Names, .onnx files and checkpoints, with commas between them. May be repeated.",
)
@click.option("--rates", metavar="LIST", default="10,30,50", type=_rates, help="The accelerations R to try.")
@click.option(
    "--pattern",
    default=Pattern.KT_GAUSSIAN.value,
    type=click.Choice([pattern.value for pattern in Pattern]),
    help="How k-space is undersampled.",
)
@click.option("--seed", default=0, type=click.IntRange(0), help="The random seed of the pattern.")
@click.option(
    "--sampling",
    metavar="FILE",
    type=Path,
    help="Your own pattern, in place of --rates and --pattern: a mask (.npy, .mat, .cfl), or an undersampled raw file.",
)
@click.option("--segmentation", metavar="FILE", type=Path, help="NIfTI or .npy, with a label for each vessel.")
@click.option("--volume-tolerance", metavar="PERCENT", default=5, type=_percent, help="The error allowed in volumes.")
@click.option("--peak-tolerance", metavar="PERCENT", default=10, type=_percent, help="The error allowed in peaks.")
@click.option("--only", type=click.Choice([FLOW, SCORES]), help="Give only the verdict on flow, or only the scores.")
@click.option("--engine", default="auto", type=click.Choice(["auto", *ENGINES]), help="What runs the models.")
@click.option("--pytorch", is_flag=True, help="Run shipped models from their checkpoints, on CUDA if there is a GPU.")
@click.option("--as-published", is_flag=True, help="Like --pytorch, with a paper's own solver: nmAPG for CLEAR.")
@click.option("--measurement", metavar="N", type=click.IntRange(1), help="Which one, in files that hold several.")
@reading_options
@setting_options(without=set(SETTING_NAMES) - CORRECTIONS)
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(
    cases: tuple[Path, ...],
    output: Path,
    names: tuple[str, ...],
    rates: list[float],
    pattern: str,
    seed: int,
    sampling: Path | None,
    segmentation: Path | None,
    volume_tolerance: float,
    peak_tolerance: float,
    only: str | None,
    engine: str,
    pytorch: bool,
    as_published: bool,
    overwrite: bool,
    **options: Any,
) -> None:
    """Say whether a protocol keeps the flow in each vessel, and score and compare models.

    A CASE is a fully sampled raw file or challenge case, a scan from flow-simulate with its truth beside it, or a
    folder of them.

    \b
      flow-eval full.h5 -o check --rates 30
    """
    source_of = click.get_current_context().get_parameter_source
    if sampling and any(source_of(name) is not ParameterSource.DEFAULT for name in ("rates", "pattern")):
        raise FlowError("--sampling states its own pattern and rate; leave --rates and --pattern out")
    check_writable(earlier := own_files(output), overwrite=overwrite)
    paths = list(dict.fromkeys(scan for path in cases for scan in find_scans(path, prefer_full=True)))
    if segmentation and len(paths) > 1:
        raise FlowError(f"--segmentation belongs to one scan, but there are {len(paths)}; evaluate each on its own")
    Settings().updated({name: value for name, value in options.items() if name in SETTING_NAMES})
    with importing():
        from flowinfer.train.evaluation.agreement import Tolerances
        from flowinfer.train.evaluation.runs import Evaluation
        from flowinfer.train.evaluation.undersampling import DrawnPattern, OwnPattern

        if only != FLOW:
            _load_pytorch()

    candidates = _candidates(names, engine, in_pytorch=pytorch or as_published, as_published=as_published)
    evaluation = Evaluation(
        output,
        candidates,
        # By default zero filling is only the scores' baseline. Nobody asks whether they may use it.
        candidates[:1] if source_of("names") is ParameterSource.DEFAULT else candidates,
        [OwnPattern.read(sampling, **options)]
        if sampling
        else [DrawnPattern(Pattern(pattern), rate, seed) for rate in rates],
        Tolerances(volume_tolerance / 100, peak_tolerance / 100),
        options,
        needs_verdict=bool(only or sampling or segmentation),
        say=click.echo,
        complain=partial(click.echo, err=True),
    )
    for number, path in enumerate(paths, 1):
        try:
            _evaluate(evaluation, number, path, segmentation, only)
        except FlowError as error:
            evaluation.fail(click.format_filename(path), error)
    evaluation.finish()
    if evaluation.written:  # An earlier run's verdict must not stand beside these scores.
        for stale in set(earlier) - evaluation.written:
            stale.unlink(missing_ok=True)
    sys.exit(1 if evaluation.has_failed else 0)


def _evaluate(evaluation: "Evaluation", number: int, path: Path, segmentation: Path | None, only: str | None) -> None:
    """Give one case its verdict and its scores, or ``only`` one of them."""
    from flowinfer.runtime.cli.measure_inputs import read_mask
    from flowinfer.train.evaluation.trials import Reference, reference_result

    name, labels = click.format_filename(path), None
    if segmentation and only == SCORES:
        labels = read_mask(segmentation, reference_result(path, evaluation.options))
    if only != SCORES:
        try:
            result = reference_result(path, evaluation.options)
            labels = read_mask(segmentation, result) if segmentation else None
            reference = Reference.of(name, path, evaluation.options, result, labels)
        except FlowError as error:
            evaluation.leave_unchecked(name, error)
        else:
            evaluation.try_protocols(number, reference, result)
        if evaluation.needs_verdict and not evaluation.has_verdict(name):
            return
    if only != FLOW:
        evaluation.score(number, name, path, labels)


def _load_pytorch() -> None:
    """Only scores and checkpoints need it. It counts the host's cores, whatever share of them a container has."""
    import torch

    from flowinfer.runtime.system.machine import core_count

    torch.set_num_threads(min(torch.get_num_threads(), core_count()))


def _candidates(lists: Sequence[str], engine: str, *, in_pytorch: bool, as_published: bool) -> list["Candidate"]:
    """Return each model with its engine. Methods without training run on the CPU whatever the others do."""
    from flowinfer.runtime.steps.reconstruct import Reconstruct
    from flowinfer.train.evaluation.cases import Candidate

    names: list[str] = []
    for text in lists:  # A file's name may hold a comma.
        names += [text] if Path(text).is_file() else [item.strip() for item in text.split(",")]
    candidates = []
    for name in dict.fromkeys(names):
        is_checkpoint = Path(name).suffix.lower() not in ("", ".onnx")
        if name.lower() in (CG_SENSE, LLR, ZERO_FILLED):
            candidate = Candidate(name, name, "cpu")
        elif is_checkpoint or (in_pytorch and name.lower() in installed_models()):
            _load_pytorch()
            from flowinfer.train.checkpoints.torch_engine import TorchModel

            in_torch = TorchModel(name if is_checkpoint else name.lower(), as_published=as_published)
            candidate = Candidate(name, in_torch, in_torch.device_for(engine))
        else:
            candidate = Candidate(name, name, engine)
        Reconstruct.warm(Settings().updated({"model": candidate.model, "engine": candidate.engine}))
        candidates.append(candidate)
    return candidates
