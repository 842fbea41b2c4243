"""A recorded scan as a source of training tiles.

It goes once through the runtime's reading steps and is then kept on disk with its readout in image space. There the
readout is the first axis, so that a step reads only the few planes that it needs.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.fourier import to_image, to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.engines.contract import PreparationConstants
from flowinfer.runtime.solve.coil_maps import with_maps
from flowinfer.runtime.solve.sense import Sense, normalise_maps
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.recipe import Phase
from flowinfer.train.simulation.random_sampling import training_sampling
from flowinfer.train.simulation.random_scan import LabelledTile

FULL_RATE = 1.5
"""Below this a scan is its own reference: partial Fourier and an elliptical shutter leave it free of folding."""
MIN_STRIP = 8
"""A strip of a 2D scan has at least this many readout positions."""
BRIGHT_SHARE = 0.25
"""A voxel has signal above this share of the magnitude's 99th percentile."""
MIN_SWING_RAD = 0.25
"""A voxel is moving blood if its phase varies over the cycle by this much, and by twice as much as the median's."""


class Recorded:
    """One scan in the cache. A fully sampled one is undersampled afresh for every example."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._repeats = np.load(folder / "repeats.npy")
        self.sampling = Sampling.from_mask(self._repeats > 0)
        self.is_full = self.sampling.rate < FULL_RATE

    @classmethod
    def store(cls, scan: Scan, constants: PreparationConstants, folder: Path) -> None:
        scan, encoding = with_maps(scan, constants), scan.acquired.encoding
        assert scan.maps is not None
        by_plane = {"samples": scan.samples, "maps": normalise_maps(scan.maps)[0]}
        if scan.acquired.case and scan.acquired.case.roi is not None:
            by_plane["roi"] = scan.acquired.case.roi
        arrays = {name: np.ascontiguousarray(np.moveaxis(values, -1, 0)) for name, values in by_plane.items()}
        arrays["repeats"] = np.zeros(scan.sampling.shape, np.float32)
        arrays["repeats"].flat[scan.sampling.index] = scan.sampling.counts if constants.counts_repeats else 1
        if len(encoding.rad_per_cm_s):
            arrays["venc"] = np.pi / np.linalg.norm(encoding.rad_per_cm_s, axis=1)
        else:  # No loss reads the VENC of a scan that has none.
            arrays["venc"] = np.array(encoding.venc_cm_s or LabelledTile.venc_cm_s)
        for name, values in arrays.items():
            with atomic_path(folder / f"{name}.npy") as partial:
                np.save(partial, values)

    def draw(self, phase: Phase, rng: np.random.Generator) -> LabelledTile:
        _, frames, partitions, lines = self.sampling.shape
        kept = (rng.integers(frames) + np.arange(phase.frames)) % frames if phase.frames else np.arange(frames)
        width = phase.readout if partitions > 1 else max(MIN_STRIP, phase.voxel_frames // (len(kept) * lines))
        x = _window(len(self._stored("samples")), width, rng)

        def planes(name: str) -> np.ndarray:
            return np.moveaxis(self._stored(name)[x], 0, -1).copy()

        repeats = self._repeats[:, kept]
        sampling = replace(Sampling.from_mask(repeats > 0), repeats=repeats[repeats > 0])
        positions = np.cumsum(self.sampling.mask).reshape(self.sampling.shape)[:, kept][sampling.mask] - 1
        maps = planes("maps")
        images, vessels = np.zeros((*sampling.shape, maps.shape[3]), np.complex64), np.zeros(maps.shape[1:], np.float32)
        venc_cm_s = tuple(self._stored("venc").tolist())
        tile = LabelledTile(planes("samples")[positions], sampling, maps, images, vessels, venc_cm_s)
        if not self.is_full:
            return tile
        return _undersampled(tile, planes("roi") if (self._folder / "roi.npy").exists() else None, phase, rng)

    def _stored(self, name: str) -> np.ndarray:
        return np.load(self._folder / f"{name}.npy", mmap_mode="r")


def moving_blood(images: np.ndarray) -> np.ndarray:
    """Find the voxels with signal whose phase difference changes over the cycle, to stand in for a segmentation.

    ``images`` is ``(V, T, ...)``; with one encoding, all voxels with signal count.
    """
    magnitude = np.abs(images).mean((0, 1))
    bright = magnitude > BRIGHT_SHARE * np.percentile(magnitude, 99)
    if len(images) == 1:
        return bright
    swing_rad = np.linalg.norm(flow_phase(images).std(1), axis=0)
    usual_rad = float(np.median(swing_rad[bright])) if bright.any() else 0
    return bright & (swing_rad > max(MIN_SWING_RAD, 2 * usual_rad))


def _window(size: int, length: int, rng: np.random.Generator) -> slice:
    start = int(rng.integers(max(1, size - length + 1)))
    return slice(start, start + length)


def _undersampled(full: LabelledTile, roi: np.ndarray | None, phase: Phase, rng: np.random.Generator) -> LabelledTile:
    """Return some of the samples of ``full``, labelled with the images of them all."""
    images = Sense(full.maps).adjoint(full.samples, full.sampling)
    full = replace(full, images=images, vessels=(moving_blood(images) if roi is None else roi).astype(np.float32))
    if phase.crop:
        full = _cropped(full, phase.crop, rng)
    keep = training_sampling(full.sampling.shape, phase, rng).mask[full.sampling.mask]
    return replace(full, samples=full.samples[keep], sampling=full.sampling.where(keep))


def _cropped(full: LabelledTile, plane: tuple[int, int], rng: np.random.Generator) -> LabelledTile:
    """Cut a fully sampled tile to at most the size ``plane`` in Z and Y."""
    z, y = (_window(*sizes, rng) for sizes in zip(full.sampling.shape[2:], plane, strict=True))
    kspace = np.zeros((*full.sampling.shape, *full.samples.shape[1:]), np.complex64)
    kspace[full.sampling.mask] = full.samples
    cropped = to_kspace(to_image(kspace, (2, 3))[:, :, z, y], (2, 3))
    return replace(
        full,
        samples=cropped.reshape(-1, *cropped.shape[4:]),
        sampling=Sampling.from_mask(np.ones(cropped.shape[:4], bool)),
        maps=full.maps[:, z, y],
        images=full.images[:, :, z, y],
        vessels=full.vessels[z, y],
    )
