"""The papers' claims at a small scale:  python benchmarks/paper_claims.py FOLDER [--only NAME] [--steps N]

Both models of a pair train from scratch, for equally many steps and from each of three seeds. A seed fixes the examples
and the first weights. They are scored on the aorta phantom. The same command carries on after an interruption.
"""

import json
import math
from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path

import click
import numpy as np
from claims import CLAIMS, LABELLED, MODELS, OTHER_SITE, SLAB, UNLABELLED, Claim, Trial
from scipy import stats

from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.evaluation.cases import ScoredCase
from flowinfer.train.fitting.loop import train
from flowinfer.train.simulation.aorta_scan import simulate_scan, standard_geometry
from flowinfer.train.simulation.protocol import Pattern, Protocol
from flowinfer.train.simulation.truth import Truth

SCORED_SEEDS, LABELLED_SEEDS, UNLABELLED_SEEDS = (0, 1), (10, 11), (20, 21, 22)
"""Phantoms of different seeds have the same aorta, but other coils, texture and noise."""
CONFIDENCE = 0.95


def simulate(protocol: Protocol, seed: int) -> tuple[RawScan, Truth]:
    return simulate_scan(replace(protocol, seed=seed), standard_geometry(protocol.matrix, thin=True))


def write_training_scans() -> None:
    undersampled = replace(OTHER_SITE, pattern=Pattern.KT_GAUSSIAN, rate=20)
    for folder, protocol, seeds in ((LABELLED, SLAB, LABELLED_SEEDS), (UNLABELLED, undersampled, UNLABELLED_SEEDS)):
        Path(folder).mkdir(exist_ok=True)
        for seed in seeds:
            if not (path := Path(folder, f"{seed}.h5")).exists():
                with atomic_path(path) as partial:
                    write_hdf5(simulate(protocol, seed)[0], partial)


@cache
def cases(protocol: Protocol) -> list[ScoredCase]:
    simulated = [simulate(protocol, seed) for seed in SCORED_SEEDS]
    return [ScoredCase.of("phantom", scan, truth.maps, truth.images, truth.roi) for scan, truth in simulated]


def mean_score(name: str, trial: Trial, seed: int, steps: int) -> float:
    """Train and score a model, as far as that has not been done. Runs of different lengths are kept apart."""
    stem = f"{name}-{steps}-steps-seed-{seed}" if name in MODELS else name
    if name in MODELS:
        recipe = MODELS[name].model_copy(update={"seed": seed}).shortened(steps)
        train(recipe, Path(f"{stem}.pt"), lambda line: click.echo(f"{stem}: {line}", err=True))
    record = Path(f"{stem}.json")
    known = json.loads(record.read_text()) if record.exists() else {}
    keys = {rate: repr(replace(trial, rates=(rate,))) for rate in trial.rates}
    for rate, key in keys.items():
        if key not in known:
            model = TorchModel(f"{stem}.pt") if name in MODELS else name
            scans = [(case, case.undersampled([rate], trial.pattern, 0)[0][1]) for case in cases(trial.protocol)]
            try:
                known[key] = float(np.mean([case.score(scan, model).scores[trial.score] for case, scan in scans]))
            except FlowError as error:  # The runtime refuses the images of a model that has learned too little.
                click.echo(f"{stem}, R = {rate}: {error}", err=True)
                return math.nan
            with atomic_path(record) as partial:
                partial.write_text(json.dumps(known))
    return float(np.mean([known[key] for key in keys.values()]))


def outcome(gains: np.ndarray) -> str:
    """Judge the gain of each seed's pair by Student's interval for their mean."""
    if np.isnan(gains).any():
        return f"Cannot tell: a model gave no result with {np.isnan(gains).sum()} of {len(gains)} seeds"
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(gains) - 1) * stats.sem(gains)
    verdict = "Better" if gains.mean() > margin else "Worse" if gains.mean() < -margin else "Cannot tell"
    return f"{verdict}: {gains.mean():+.3f} ± {margin:.3f}"


def table_row(claim: Claim, seeds: int, steps: int) -> str:
    trial = claim.trial
    ours, other = (
        np.array([mean_score(name, trial, seed, steps) for seed in range(seeds)]) for name in (claim.ours, claim.other)
    )
    cells = [
        f"`{claim.ours}`",
        f"`{claim.other}`",
        f"{trial.score}, R = {', '.join(map(str, trial.rates))}",
        *(f"{each.mean():.3f} ({each.min():.3f} to {each.max():.3f})" for each in (ours, other)),
        outcome(ours - other if trial.score == "PSNR" else other - ours),
        "{} against {}".format(*claim.published) if claim.published else "",
    ]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(sorted({name for claim in CLAIMS for name in (claim.paper, claim.other)})),
    metavar="NAME",
    help="A paper, such as cmag, or the second model of a pair, such as cmag-polyak. May be repeated.",
)
@click.option("--steps", type=click.IntRange(1), default=300, show_default=True)
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True)
def main(folder: Path, only: tuple[str, ...], steps: int, seeds: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):  # The recipes name their scans from here, so that the folder can be moved.
        write_training_scans()
        print(
            "| Model | Against | Score | Its mean and range | The other's | Gain, with its 95% interval | Published |"
        )
        print("|---|---|---|---|---|---|---|")
        for claim in CLAIMS:
            if not only or {claim.paper, claim.other} & set(only):
                print(table_row(claim, seeds, steps), flush=True)


if __name__ == "__main__":
    main()
