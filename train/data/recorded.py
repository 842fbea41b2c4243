"""A recorded scan as a source of training slabs.

It goes once through the runtime's reading steps and is then kept on disk with its readout in image space,
so that a step reads only the few planes that it needs.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flowinfer.runtime.data.fourier import to_image, to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.solve.coil_maps import estimate_maps
from flowinfer.runtime.solve.sense import Sense, normalise_maps
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.evaluation.scores import moving_blood
from flowinfer.train.recipe import Phase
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
        # On disk the readout comes first, so that a few planes lie together.
        if scan.maps is None:
            maps = estimate_maps(scan.samples.T, scan.sampling)
        else:
            maps = np.ascontiguousarray(np.moveaxis(scan.maps, -1, 0))
        samples = scan.samples.transpose(2, 0, 1)
        arrays = {"samples": samples, "maps": normalise_maps(maps)[0], "mask": scan.sampling.mask}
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
