"""All methods on held-out simulation and on the in-vivo slice:  python benchmarks/methods.py DATA [MODEL ...]"""

import sys
from pathlib import Path

from reference_cases import aorta_masks, in_vivo_images, in_vivo_scan

from flowinfer.runtime import FlowError
from flowinfer.runtime.settings import installed_models
from flowinfer.train.evaluation.cases import ScoredCase
from flowinfer.train.evaluation.report import Row, markdown_table
from flowinfer.train.simulation.aorta_scan import simulate_scan, standard_geometry
from flowinfer.train.simulation.protocol import Pattern, Protocol

SLAB = Protocol(matrix=(8, 64, 20), frames=16, pattern=Pattern.FULL, rate=1, seed=7)
IN_VIVO_COLUMNS = slice(72, 136)
"""The readout positions round both aortas."""


def compare(case: ScoredCase, rates: list[float], pattern: Pattern, models: list[str]) -> None:
    rows = []
    for rate, scan in case.undersampled(rates, pattern, seed=0):
        for model in models:
            try:
                rows.append(Row(case.name, rate, model, case.score(scan, model)[1]))
            except FlowError as error:
                rows.append(Row(case.name, rate, f"{model}: {error}", {}))
    print(f"{case.name}\n\n{markdown_table(rows)}", flush=True)


if __name__ == "__main__":
    chosen = sys.argv[2:] or installed_models()
    raw, truth = simulate_scan(SLAB, standard_geometry(SLAB.matrix, thin=True))
    compare(ScoredCase.of("phantom", raw, truth.maps, truth.images, truth.roi), [10, 30], Pattern.KT_GAUSSIAN, chosen)
    whole = in_vivo_images(Path(sys.argv[1]))
    roi = sum(aorta_masks(whole.shape).values())[..., IN_VIVO_COLUMNS] > 0
    kspace, maps = in_vivo_scan(images := whole[..., IN_VIVO_COLUMNS], Pattern.FULL, 1, seed=0)
    compare(ScoredCase.of("in vivo", kspace, maps, images, roi), [8], Pattern.INTERLEAVED, chosen)
