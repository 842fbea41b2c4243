"""From a tile's samples and maps to a model's inputs. Training calls this too, so it sees what is deployed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage

from flowinfer.runtime.data.fourier import TINY, unit_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import INPUT_AXES, Inputs, PreparationConstants, Scaling
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import TileData, brightness, noise_variance

MAX_CROWDING_PLANES = 16
"""The overlap of samples is averaged over about this many readout positions at most."""
NOISE_LIMITS = (1e-6, 1e2)
"""The noise variance that a model is told, in its own units, stays within these, even for an empty tile."""


@dataclass(frozen=True)
class Preparation:
    """What is divided out of a tile before a model sees it."""

    scale: np.ndarray
    """``(V,)``; 0 for an empty tile."""
    phase: np.ndarray
    """Complex ``(Z, Y, X)``."""
    maps: np.ndarray
    """``(K, Z, Y, X)``, after ``mixing``."""
    start: np.ndarray
    """``(V, Z, Y, X)``."""
    rate: float
    mixing: np.ndarray | None = None
    """``(X, K, C)``, if the coils are combined."""
    overlap: np.ndarray | None = None
    """``(Z, Y)``: how much two samples tell of one another, by their distance, if samples are weighted by that."""
    noise_variance: float | None = None
    """That of one readout, in the units of the samples, if the model is told it."""

    @property
    def unit(self) -> np.ndarray:
        """Complex ``(V, 1, Z, Y, X)``: a model's output times this is the image."""
        return (self.scale[:, None, None, None, None] * self.phase).astype(np.complex64)

    def inputs(self, samples: np.ndarray, sampling: Sampling) -> Inputs:
        """Return a model's inputs for ``samples (N, C, X)``, as a batch of one tile."""
        inverse = np.divide(1, self.scale, out=np.zeros_like(self.scale), where=self.scale > TINY).astype(np.float32)
        by_plane = samples.transpose(2, 0, 1)
        if self.mixing is not None:
            by_plane = np.ascontiguousarray(by_plane) @ self.mixing.swapaxes(1, 2)
        by_plane = by_plane * inverse[sampling.coordinates[0], None]
        weights = np.ones(len(samples), np.float32) if self.overlap is None else 1 / _crowding(self.overlap, sampling)
        start = self.start * self.phase.conj() * inverse[:, None, None, None]
        inputs = {
            "samples": _as_pairs(sampling.pack(by_plane.swapaxes(0, 1)))[None],
            "ky": sampling.pack(sampling.coordinates[3].astype(np.int64)),
            "weights": sampling.pack(weights)[None],
            "maps": _as_pairs(np.moveaxis(self.maps * self.phase, 3, 0))[None],
            "start": _as_pairs(np.moveaxis(start, 3, 1))[None],
            "rate": np.array([self.rate], np.float32),
        }
        if self.noise_variance is not None:
            variance = np.clip(self.noise_variance * float(inverse[0]) ** 2, *NOISE_LIMITS)
            inputs["noise"] = sampling.pack((variance / sampling.counts).astype(np.float32))[None]
        return inputs


def prepare(tile: TileData, scaling: Scaling, constants: PreparationConstants) -> Preparation:
    """Work out what to divide out of ``tile``."""
    static, rate = tile.static, tile.sampling.rate
    if scaling not in ("static-image", "static-noise"):
        scale = np.broadcast_to(_plain_scale(tile, scaling, constants), len(static))
        return Preparation(scale, np.ones(static.shape[1:], np.float32), tile.maps, 0 * static, rate)

    scale = np.full(len(static), brightness(static), np.float32)
    # Within the plane only, as maps may have a phase of their own in each plane.
    plane = (1, 2) if static.shape[1] == 1 else (0, 1)
    phase = unit_phase(scipy.ndimage.gaussian_filter(static[0], constants.phase_blur_voxels, axes=plane))

    by_plane = np.ascontiguousarray(np.moveaxis(tile.maps, 3, 0)).reshape(static.shape[3], len(tile.maps), -1)
    strength, vectors = np.linalg.eigh(by_plane @ by_plane.conj().swapaxes(1, 2) / by_plane.shape[2])
    mixing = vectors.conj().swapaxes(1, 2)[:, -constants.coils :]
    levelling = 1 / np.sqrt(strength[:, -constants.coils :, None] + constants.coil_damping)
    maps = mixing @ by_plane

    def gridded(flat: np.ndarray) -> np.ndarray:
        return np.moveaxis(flat, 0, 2).reshape(flat.shape[1], *static.shape[1:3], -1)

    if scaling == "static-noise":  # The model weighs the coils itself, so their noise stays equal.
        middle = slice(len(maps) // 2, len(maps) // 2 + 1)
        overlap = _overlap(gridded(levelling[middle] * maps[middle]))
        variance = noise_variance(tile.samples, tile.sampling)
        return Preparation(scale, phase, gridded(maps), static, rate, mixing, overlap, variance)
    levelled = gridded(levelling * maps)
    overlap = _overlap(levelled[..., :: max(1, len(maps) // MAX_CROWDING_PLANES)])
    return Preparation(scale, phase, levelled, static, rate, levelling * mixing, overlap)


def select_encodings(inputs: Inputs, encodings: Sequence[int]) -> Inputs:
    """Return the inputs for some of the encodings."""
    return {
        name: values.take(encodings, INPUT_AXES[name].index("V")) if "V" in INPUT_AXES[name] else values
        for name, values in inputs.items()
    }


def as_batch(tiles: Sequence[Inputs]) -> Inputs:
    """Join the inputs of equally wide tiles of one scan."""
    return {
        name: np.concatenate([tile[name] for tile in tiles]) if INPUT_AXES[name][0] == "B" else first
        for name, first in tiles[0].items()
    }


def _plain_scale(tile: TileData, scaling: Scaling, constants: PreparationConstants) -> np.ndarray:
    """Return one of the papers' scales: one for each encoding, or one for all."""
    if scaling == "peak":
        return np.abs(Sense(tile.maps).adjoint(tile.samples, tile.sampling)).max((1, 2, 3, 4))
    magnitude, encoding = np.abs(tile.samples), tile.sampling.coordinates[0]
    if scaling == "winsorised-rms":
        magnitude = np.minimum(magnitude, np.percentile(magnitude, constants.winsor_percentile))
    energy = np.square(magnitude).mean((1, 2), dtype=np.float64)
    if scaling == "rms-per-encoding":
        return np.sqrt(np.bincount(encoding, energy) / np.bincount(encoding))
    return np.sqrt(energy.mean(keepdims=True))


def _as_pairs(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.complex64).view(np.float32).reshape(*values.shape, 2)


def _overlap(maps: np.ndarray) -> np.ndarray:
    """Return ``(Z, Y)``, the squared inner product of two samples by their distance in k-space, which is 1 at 0."""
    by_plane = np.moveaxis(maps, 3, 0)
    overlap = np.square(np.abs(scipy.fft.fft2(by_plane[:, :, None] * by_plane[:, None].conj()))).sum((0, 1, 2))
    return overlap / max(overlap[0, 0], TINY)


def _crowding(overlap: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Return ``(N,)``, each sample's overlap with its frame's samples. As 1 / W it makes A^H W A a near projection."""
    spectrum = scipy.fft.rfft2(sampling.mask.astype(np.float32)) * scipy.fft.rfft2(overlap)
    return np.maximum(scipy.fft.irfft2(spectrum, s=overlap.shape).ravel()[sampling.index], 1)
