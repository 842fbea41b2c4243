"""The data of a training run: the simulator, and recorded scans in a cache."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import distributed

from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.inputs import find_scans
from flowinfer.runtime.settings import Settings
from flowinfer.runtime.settings.file import read_settings_file
from flowinfer.train.data.batches import Simulator, TileSource
from flowinfer.train.data.recorded import FULL_RATE, Recorded
from flowinfer.train.recipe import SIMULATOR, Recipe

CACHING_TIMEOUT = timedelta(days=7)
"""How long the other processes of a torchrun wait for the scans. torchrun itself ends them if the first one fails."""


class TrainingData:
    """The sources of a recipe's examples. Recorded scans are read once, into the folder ``cache``."""

    def __init__(self, recipe: Recipe, cache: Path, report: Callable[[str], None]) -> None:
        self._cache, self._report, self._constants = cache, report, recipe.preparation
        self._reading, self._reading_key = recipe.reading, _reading_key(**recipe.reading)
        self._is_first = int(os.environ.get("LOCAL_RANK", 0)) == 0
        if not recipe.data and not recipe.self_supervised_data:
            raise FlowError("this recipe needs scans: add --data (fully sampled) or --self-supervised (undersampled)")
        with _first_process_ahead(self._is_first):
            self.supervised = list(self._sources(recipe.data))
            if any(map(_is_undersampled, self.supervised)):
                raise FlowError("--data needs fully sampled scans; give undersampled ones with --self-supervised")
            self.self_supervised = list(self._sources(recipe.self_supervised_data))
            held_out = list(self._sources(recipe.validation_data))
        self.validation = (
            [source for source in held_out if not _is_undersampled(source)],
            [source for source in held_out if _is_undersampled(source)],
        )
        """The held-out sources that have a reference, and those that have none."""

    def _sources(self, names: Sequence[str]) -> Iterator[TileSource]:
        for name in names:
            if name == SIMULATOR:
                yield Simulator(self._constants)
                continue
            for path in find_scans(Path(name), prefer_full=True):
                try:
                    yield from map(Recorded, self._cached(path))
                except FlowError as error:
                    raise FlowError(f"{path}: {error}") from error

    def _cached(self, path: Path) -> list[Path]:
        state = path.stat()
        key = repr((path.resolve(), state.st_size, state.st_mtime_ns, self._reading_key, self._constants))
        folder = self._cache / hashlib.sha256(key.encode()).hexdigest()[:16]
        if not (folder / "complete").exists():
            self._cache.mkdir(0o700, parents=True, exist_ok=True)
            self._report(f"reading scan {len(list(self._cache.iterdir())) + 1}")
            for number, scan in enumerate(read_scans(path, **self._reading)):
                _require_venc(scan)
                for warning in scan.remarks.warnings:
                    self._report(f"warning: {warning}")
                Recorded.store(scan, self._constants, folder / str(number))
            (folder / "complete").touch()
        return sorted(part for part in folder.iterdir() if part.is_dir())

    def remove_cache(self) -> None:
        if self._is_first:  # Machines that share the disk all try.
            shutil.rmtree(self._cache, ignore_errors=True)


def _reading_key(settings: str | None = None, measurement: int | None = None, **options: Any) -> str:
    """Check the keywords of ``read_scans``, and return text that changes with them and with their settings file."""
    return repr((read_settings_file(settings).settings, Settings().updated(options), measurement))


def _require_venc(scan: Scan) -> None:
    """A loss may be in cm/s, so a scan that serves as a reference needs its VENC, though not its directions."""
    encoding, has_flow = scan.acquired.encoding, scan.sampling.shape[0] > 1
    if has_flow and scan.sampling.rate < FULL_RATE and not encoding.venc_cm_s:
        raise FlowError(encoding.problem or "training needs this scan's VENC, so leave out --directions none")


@contextmanager
def _first_process_ahead(is_first: bool) -> Iterator[None]:
    """Under torchrun, each machine's first process runs the block before the others begin it."""
    if not distributed.is_initialized():
        yield
        return
    # The run's own group gives up after minutes, which is right for a step but not for reading hundreds of scans.
    patient_group = distributed.new_group(backend="gloo", timeout=CACHING_TIMEOUT)
    if not is_first:
        distributed.barrier(patient_group)
    yield
    if is_first:
        distributed.barrier(patient_group)


def _is_undersampled(source: TileSource) -> bool:
    return isinstance(source, Recorded) and not source.is_full
