"""Each paper's central claim at small scale:  python benchmarks/paper_claims.py FOLDER [CLAIM ...]

Twins train into FOLDER from one seed, differ in one thing, and are scored on the aorta phantom, which neither has seen.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from flowinfer.runtime.data.readouts import RawScan
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.evaluation.cases import ScoredCase
from flowinfer.train.fitting.loop import train
from flowinfer.train.recipe import Recipe, load_recipe
from flowinfer.train.simulation.aorta_scan import Truth, simulate_scan, standard_geometry
from flowinfer.train.simulation.protocol import Pattern, Protocol

SLAB = Protocol(matrix=(6, 64, 20), frames=16, pattern=Pattern.FULL, rate=1)
SLICE = Protocol(matrix=(64, 96, 1), frames=24, encodings=2, pattern=Pattern.FULL, rate=1)
SHIFTED = replace(SLAB, snr=5, coils=4)
"""Noisier, and with fewer coils, than nearly all of training."""


def changed(recipe: Recipe, **tables: dict) -> Recipe:
    return recipe.model_copy(update={name: getattr(recipe, name) | table for name, table in tables.items()})


def simulate(protocol: Protocol, seed: int) -> tuple[RawScan, Truth]:
    return simulate_scan(replace(protocol, seed=seed), standard_geometry(protocol.matrix, thin=True))


def compare(folder: Path, twins: dict[str, Recipe], protocol: Protocol, rates: list[float], pattern: Pattern) -> None:
    simulated = [simulate(protocol, seed) for seed in (0, 1)]
    cases = [ScoredCase.of("phantom", scan, truth.maps, truth.images, truth.roi) for scan, truth in simulated]
    for name, recipe in twins.items():
        train(recipe.model_copy(update={"validation_examples": 0}), folder / f"{name}.pt", lambda line: None)
        model = TorchModel(folder / f"{name}.pt")
        for rate in rates:
            scores = [case.score(scan, model)[1] for case in cases for _, scan in case.undersampled([rate], pattern, 0)]
            means = (f"{key} {np.mean([each[key] for each in scores]):.3f}" for key in ("RelErr", "AngErr", "PSNR"))
            print(f"{name}, R = {rate}:", ", ".join(means), flush=True)


def flowmodl(folder: Path) -> None:
    recipe = load_recipe("flowmodl").shortened(400)
    twins = {
        "flowmodl": recipe,
        "flowmodl-unconditioned": changed(recipe, architecture={"conditioned": False}),
        "flowmodl-image-loss": changed(recipe, loss={"velocity": 0, "relative": 0, "angle": 0}),
    }
    compare(folder, twins, SLAB, [10, 50], Pattern.KT_GAUSSIAN)


def shifted_scans(folder: Path) -> list[str]:
    """A site's own undersampled scans; those that are scored have other coils, texture and noise."""
    scans = [str(folder / f"shifted-{seed}.h5") for seed in (10, 11, 12)]
    for seed, path in enumerate(scans, 10):
        write_hdf5(simulate(replace(SHIFTED, pattern=Pattern.KT_GAUSSIAN, rate=20), seed)[0], Path(path))
    return scans


def default(folder: Path) -> None:
    recipe = load_recipe("self-supervised").shortened(100)
    twins = {
        "default-supervised": recipe,
        "default-joint": recipe.model_copy(update={"self_supervised_data": shifted_scans(folder)}),
    }
    compare(folder, twins, SHIFTED, [20], Pattern.KT_GAUSSIAN)


def jssl(folder: Path) -> None:
    scans = shifted_scans(folder)
    recipe = load_recipe("jssl", start_from="jssl", seed=1, learning_rate=5e-4, matrix_learning_rate=3e-3).shortened(60)
    joint = load_recipe("jssl-paper").self_supervision
    twins = {
        "jssl-supervised": recipe.model_copy(update={"self_supervised_data": []}),
        "jssl-joint": recipe.model_copy(update={"self_supervised_data": scans, "self_supervision": joint}),
    }
    compare(folder, twins, SHIFTED, [20], Pattern.KT_GAUSSIAN)


def cmag(folder: Path) -> None:
    """From zero filling, as in the paper: a time-averaged start would hand the baseline the neighbours' data too."""
    recipe = load_recipe("cmag", scaling="peak").shortened(300)
    twins = {"cmag": recipe, "cmag-no-magnitude": changed(recipe, architecture={"magnitudes": "none"})}
    compare(folder, twins, SLICE, [8], Pattern.INTERLEAVED)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    claims = {"flowmodl": flowmodl, "jssl": jssl, "cmag": cmag, "default": default}
    for claim in sys.argv[2:] or claims:
        claims[claim](Path(sys.argv[1]))
