"""What a model has been trained on, which its checkpoint states and the runtime holds each scan against."""

import math
from collections.abc import Iterable, Sequence

from flowinfer.runtime.engines.contract import Coverage
from flowinfer.train.data.batches import TileSource
from flowinfer.train.data.recorded import Recorded
from flowinfer.train.recipe import Phase
from flowinfer.train.simulation import random_sampling
from flowinfer.train.unrolling.example import Example

THEN = "; then "
"""This stands between the runs that a model has had."""


class Experience:
    """The range of R of the examples so far.

    ``earlier`` is what the model had seen when ``done`` steps of this run were over, and the run has ``steps`` in all.
    """

    def __init__(self, sources: Sequence[TileSource], earlier: Coverage | None, done: int, steps: int) -> None:
        recorded = [source for source in sources if isinstance(source, Recorded)]
        self._acquired_rates = {source.sampling.rate for source in recorded if not source.is_full}
        kinds = [f"{len(recorded)} recorded scan(s)"] if recorded else []
        if len(recorded) < len(sources):
            kinds.append("simulation")
        runs = earlier.trained_on.split(THEN) if earlier else []
        other_runs = runs[:-1] if done else runs
        self._trained_on = THEN.join([*other_runs, f"{' and '.join(kinds)}, {steps} steps"])
        self._lowest = earlier.min_rate if earlier else math.inf
        self._highest = {"2D": earlier.max_rate_2d if earlier else 0, "3D": earlier.max_rate_3d if earlier else 0}

    def note(self, phase: Phase, examples: Iterable[Example]) -> None:
        """Widen the range to the whole numbers round each example's R."""
        for example in examples:
            _, frames, partitions, _ = example.inputs["ky"].shape
            kind, rate = "2D" if partitions == 1 else "3D", float(example.inputs["rate"])
            lowest, highest = self._intended_rates(phase, kind, frames, rate)
            self._lowest = min(self._lowest, max(lowest, min(math.floor(rate), highest)))
            self._highest[kind] = max(self._highest[kind], min(highest, max(math.ceil(rate), lowest)))

    def _intended_rates(self, phase: Phase, kind: str, frames: int, rate: float) -> tuple[float, float]:
        """The range that an example was drawn from. A few are then thinned out far past it, too few to learn from."""
        for acquired_rate in self._acquired_rates:
            if math.isclose(rate, acquired_rate, rel_tol=1e-6):
                return acquired_rate, acquired_rate
        if phase.rates:
            return min(phase.rates), max(phase.rates)
        lowest, highest = random_sampling.RATES
        if kind == "2D":
            return lowest, random_sampling.MAX_RATE_2D
        return lowest, min(highest, random_sampling.MAX_RATE_PER_FRAME * frames)

    def coverage(self) -> Coverage:
        return Coverage(
            trained_on=self._trained_on,
            min_rate=self._lowest,
            max_rate_2d=self._highest["2D"],
            max_rate_3d=self._highest["3D"],
            min_frames=random_sampling.MIN_FRAMES,
            min_coverage=random_sampling.MIN_COVERAGE,
        )
