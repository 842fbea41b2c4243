"""The data of a training run: the simulator, and recorded scans in a cache."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import distributed

from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.engines.contract import Coverage
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.inputs import find_scans
from flowinfer.train.data.batches import Simulator, SlabSource
from flowinfer.train.data.recorded import Recorded
from flowinfer.train.recipe import SIMULATOR, Recipe
from flowinfer.train.simulation import random_scan

THEN = "; then "


class TrainingData:
    def __init__(self, recipe: Recipe, cache: Path, report: Callable[[str], None]) -> None:
        self._cache, self._report = cache, report
        self._is_first = int(os.environ.get("LOCAL_RANK", 0)) == 0
        if not recipe.data and not recipe.self_supervised_data:
            raise FlowError("this recipe needs scans: add --data (fully sampled) or --self-supervised (undersampled)")
        if not self._is_first:
            distributed.barrier()
        self.supervised = list(self._sources(recipe.data))
        self.self_supervised = list(self._sources(recipe.self_supervised_data))
        if any(map(_is_undersampled, self.supervised)):
            raise FlowError("--data needs fully sampled scans; give undersampled ones with --self-supervised")
        held = list(self._sources(recipe.validation_data))
        self.validation = [each for each in held if not _is_undersampled(each)], list(filter(_is_undersampled, held))
        """Sources with a reference, and sources without."""
        if self._is_first and distributed.is_initialized():
            distributed.barrier()

    def _sources(self, names: Sequence[str]) -> Iterator[SlabSource]:
        for name in names:
            if name == SIMULATOR:
                yield Simulator()
                continue
            for path in find_scans(Path(name), prefer_full=True):
                try:
                    yield from map(Recorded, self._cached(path))
                except FlowError as error:
                    raise FlowError(f"{path}: {error}") from error

    def _cached(self, path: Path) -> list[Path]:
        state = path.stat()
        key = hashlib.sha256(repr((path.resolve(), state.st_size, state.st_mtime_ns)).encode()).hexdigest()[:16]
        folder = self._cache / key
        if not (folder / "complete").exists():
            self._cache.mkdir(0o700, parents=True, exist_ok=True)
            self._report(f"reading scan {len(list(self._cache.iterdir())) + 1}")
            for number, scan in enumerate(read_scans(path)):
                Recorded.store(scan, folder / str(number))
            (folder / "complete").touch()
        return sorted(part for part in folder.iterdir() if part.is_dir())

    def remove_cache(self) -> None:
        if self._is_first:  # Machines that share the disk all try.
            shutil.rmtree(self._cache, ignore_errors=True)

    def coverage(self, recipe: Recipe, earlier: Coverage | None, done: int) -> Coverage:
        """What a model has seen after this run, given what it had seen when ``done`` of the run's steps were over."""
        sources = [*self.supervised, *self.self_supervised]
        recorded = [source for source in sources if isinstance(source, Recorded)]
        lowest, highest = random_scan.RATES
        rates: dict[bool, list[float]] = {True: [], False: []}  # By whether the scan is 2D.
        for source in filter(_is_undersampled, recorded):
            rates[source.sampling.shape[2] == 1].append(source.sampling.rate)
        for phase in recipe.phases:
            kinds = {each.sampling.shape[2] == 1 for each in recorded if each.is_full}
            if len(recorded) < len(sources):
                kinds |= {is_2d for is_2d in (True, False) if phase.share_2d != (0 if is_2d else 1)}
            for is_2d in kinds:
                rates[is_2d] += phase.rates or [lowest, random_scan.MAX_RATE_2D if is_2d else highest]

        parts = [f"{len(recorded)} recorded scan(s)"] * bool(recorded) + ["simulation"] * (len(recorded) < len(sources))
        trained_on = f"{' and '.join(parts)}, {recipe.steps} steps"
        if earlier:
            other_runs = earlier.trained_on.split(THEN)[: -1 if done else None]
            trained_on = THEN.join([*other_runs, trained_on])
            rates[True] += [earlier.min_rate, earlier.max_rate_2d] * bool(earlier.max_rate_2d)
            rates[False] += [earlier.min_rate, earlier.max_rate_3d] * bool(earlier.max_rate_3d)
        return Coverage(
            trained_on=trained_on,
            min_rate=min(rates[True] + rates[False]),
            max_rate_2d=max(rates[True], default=0),
            max_rate_3d=max(rates[False], default=0),
            min_frames=random_scan.MIN_FRAMES,
            min_coverage=random_scan.MIN_COVERAGE,
        )


def _is_undersampled(source: SlabSource) -> bool:
    return isinstance(source, Recorded) and not source.is_full
