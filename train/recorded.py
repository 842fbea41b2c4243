"""The data of a training run: the simulator, and recorded scans.

A recorded scan goes once through the runtime's reading steps and is then kept on disk with its readout in image space,
so that a step reads only the few planes that it needs.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import distributed

from flowinfer.runtime.atomic import atomic_path
from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.coil_maps import estimate_maps
from flowinfer.runtime.contract import Coverage
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.fourier import to_image, to_kspace
from flowinfer.runtime.inputs import find_scans
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.sense import Sense, normalise_maps
from flowinfer.runtime.steps.base import Scan
from flowinfer.train.batches import Simulator, SlabSource
from flowinfer.train.recipe import SIMULATOR, Phase, Recipe
from flowinfer.train.scores import moving_blood
from flowinfer.train.simulation import random_scan
from flowinfer.train.simulation.random_scan import Slab, training_mask

FULL_RATE = 1.5
"""Below this a scan is its own reference: partial Fourier and an elliptical shutter leave it free of folding."""


class Recorded:
    """One scan in the cache. A fully sampled one is undersampled afresh for every example."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sampling = Sampling.from_mask(self._load("mask"))
        self.is_full = self.sampling.rate < FULL_RATE

    @classmethod
    def store(cls, scan: Scan, folder: Path) -> None:
        maps = estimate_maps(scan.samples.swapaxes(1, 2), scan.sampling) if scan.maps is None else scan.maps
        arrays = {"samples": scan.samples, "maps": normalise_maps(maps)[0], "mask": scan.sampling.mask}
        arrays["venc"] = np.array(scan.acquired.encoding.venc_cm_s or Slab.venc_cm_s)
        if scan.acquired.case and scan.acquired.case.roi is not None:
            arrays["roi"] = np.moveaxis(scan.acquired.case.roi, 2, 0)
        for name, values in arrays.items():
            with atomic_path(folder / f"{name}.npy") as partial:
                np.save(partial, values)

    def _load(self, name: str) -> np.ndarray:
        return np.load(self._folder / f"{name}.npy", mmap_mode="r")

    def draw(self, phase: Phase, rng: np.random.Generator) -> Slab:
        encodings, frames, partitions, lines = self.sampling.shape
        stored = self._load("samples")
        kept = (rng.integers(frames) + np.arange(phase.frames)) % frames if phase.frames else np.arange(frames)
        width = phase.readout if partitions > 1 else max(8, phase.voxel_frames // (len(kept) * lines))
        x = _window(len(stored), width, rng)
        mask = self.sampling.mask[:, kept]
        positions = np.cumsum(self.sampling.mask).reshape(self.sampling.shape)[:, kept][mask] - 1
        samples, maps = stored[x][:, positions].swapaxes(1, 2), np.array(self._load("maps")[x])
        vessels = np.zeros((len(maps), partitions, lines), np.float32)
        images = np.zeros((encodings, len(kept), *vessels.shape), np.complex64)
        slab = Slab(samples, Sampling.from_mask(mask), maps, images, vessels, tuple(self._load("venc").tolist()))
        if not self.is_full:
            return slab
        roi = self._load("roi")[x] if (self._folder / "roi.npy").exists() else None
        return _undersampled(slab, roi, phase, rng)


def _window(size: int, length: int, rng: np.random.Generator) -> slice:
    start = int(rng.integers(max(1, size - length + 1)))
    return slice(start, start + length)


def _undersampled(full: Slab, roi: np.ndarray | None, phase: Phase, rng: np.random.Generator) -> Slab:
    images = Sense(full.maps).adjoint(full.samples, full.sampling)
    vessels = (moving_blood(images) if roi is None else roi).astype(np.float32)
    if phase.crop:
        kspace = np.zeros((*full.samples.shape[:2], *full.sampling.shape), np.complex64)
        kspace[:, :, full.sampling.mask] = full.samples
        part: Any = (..., *(_window(*sizes, rng) for sizes in zip(vessels.shape[1:], phase.crop, strict=True)))
        cropped = to_kspace(to_image(kspace)[part])
        images, vessels = images[part], vessels[part]
        sampling = Sampling.from_mask(np.ones(cropped.shape[2:], bool))
        full = replace(full, samples=cropped.reshape(*cropped.shape[:2], -1), sampling=sampling, maps=full.maps[part])
    mask = training_mask(full.sampling.shape, phase, rng) & full.sampling.mask
    samples = full.samples[..., mask[full.sampling.mask]]
    return replace(full, samples=samples, sampling=Sampling.from_mask(mask), images=images, vessels=vessels)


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

    def coverage(self, recipe: Recipe, earlier: Coverage | None) -> Coverage:
        """What a model has seen after this run, given what it had seen before."""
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
            trained_on = f"{earlier.trained_on}; then {trained_on}"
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
