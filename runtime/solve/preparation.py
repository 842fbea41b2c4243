"""From a slab's samples and maps to a model's inputs. Training calls this too, so it sees what is deployed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage

from flowinfer.runtime.data.fourier import TINY, unit_phase
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import INPUT_AXES, Scaling
from flowinfer.runtime.solve.sense import Sense

MODEL_COILS = 8
COIL_DAMPING = 0.03
WINSOR_PERCENTILE = 99.5

Inputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Preparation:
    """What is divided out of a slab before a model sees it."""

    scale: np.ndarray
    """``(V,)``; 0 for an empty slab."""
    phase: np.ndarray
    """Complex ``(X, Z, Y)``."""
    maps: np.ndarray
    """``(X, K, Z, Y)``, after ``mixing``."""
    mixing: np.ndarray | None
    """``(X, K, C)``, if the data term is preconditioned."""
    start: np.ndarray
    """``(V, X, Z, Y)``."""
    rate: float

    @property
    def unit(self) -> np.ndarray:
        """Complex ``(V, 1, X, Z, Y)``: a model's output times this is the image."""
        return (self.scale[:, None, None, None, None] * self.phase).astype(np.complex64)

    def inputs(self, samples: np.ndarray, sampling: Sampling) -> Inputs:
        """A model's inputs for ``samples (X, C, N)``, as a batch of one slab."""
        inverse = np.divide(1, self.scale, out=np.zeros_like(self.scale), where=self.scale > TINY).astype(np.float32)
        weights = np.ones(len(sampling.index), np.float32)
        if self.mixing is not None:
            samples, weights = self.mixing @ samples, _sample_weights(self.maps, sampling)
        samples = samples * inverse[sampling.coordinates[0]]
        return {
            "samples": _as_pairs(sampling.pack(samples.transpose(2, 0, 1)))[None],
            "ky": sampling.pack(sampling.coordinates[3].astype(np.int64)),
            "weights": sampling.pack(weights)[None],
            "maps": _as_pairs(self.maps * self.phase[:, None])[None],
            "start": _as_pairs(self.start * self.phase.conj() * inverse[:, None, None, None])[None],
            "rate": np.array([self.rate], np.float32),
        }


def select_encodings(inputs: Inputs, encodings: Sequence[int]) -> Inputs:
    return {
        name: values.take(encodings, INPUT_AXES[name].index("V")) if "V" in INPUT_AXES[name] else values
        for name, values in inputs.items()
    }


def as_batch(slabs: Sequence[Inputs]) -> Inputs:
    """Slabs of one scan and of equal size."""
    return {
        name: np.concatenate([slab[name] for slab in slabs]) if axes[0] == "B" else slabs[0][name]
        for name, axes in INPUT_AXES.items()
    }


def static_images(samples: np.ndarray, maps: np.ndarray, sampling: Sampling) -> np.ndarray:
    """The time-averaged image of each encoding, ``(V, X, Z, Y)``. ``maps`` have a root sum of squares of 1 or 0."""
    sense = Sense(maps)
    sums, counts = sampling.sum_over_frames(samples)
    # A weight of n / (n + 1) on the mean of n samples trusts repeated points more, yet keeps the system well scaled.
    total = counts.sum(0)
    pooled = sense.combine(sums.sum(0) / (total + 1))
    common = sense.solve(pooled, total / (total + 1), start=np.zeros_like(pooled), damping=2e-3, steps=12)
    each = sense.combine(sums / (counts + 1)[:, None, None])
    return sense.solve(each, counts / (counts + 1), start=np.broadcast_to(common, each.shape), damping=0.05, steps=3)


def prepare(
    samples: np.ndarray, maps: np.ndarray, sampling: Sampling, static: np.ndarray, scaling: Scaling
) -> Preparation:
    """``samples`` is ``(X, C, N)``, ``maps`` ``(X, C, Z, Y)`` and ``static`` ``(V, X, Z, Y)``."""
    if scaling != "static-image":
        scale = np.broadcast_to(_plain_scale(samples, maps, sampling, scaling), len(static))
        return Preparation(scale, np.ones(static.shape[1:], np.float32), maps, None, 0 * static, sampling.rate)

    magnitude = np.abs(static)
    # The mean weighted by brightness does not depend on how much of the plane is air.
    scale = np.full(len(static), np.square(magnitude).sum() / max(magnitude.sum(), TINY))
    # Within the plane only: the estimated maps of each plane have a phase of their own.
    plane = (0, 2) if static.shape[2] == 1 else (1, 2)
    phase = unit_phase(scipy.ndimage.gaussian_filter(static[0], 1.5, axes=plane))
    mixing = _coil_preconditioner(maps)
    maps = (mixing @ maps.reshape(*maps.shape[:2], -1)).reshape(len(maps), -1, *maps.shape[2:])
    return Preparation(scale, phase, maps, mixing, static, sampling.rate)


def _plain_scale(samples: np.ndarray, maps: np.ndarray, sampling: Sampling, scaling: Scaling) -> np.ndarray:
    """The papers' scales: one for each encoding, or one for all."""
    if scaling == "peak":
        return np.abs(Sense(maps).adjoint(samples, sampling)).max((1, 2, 3, 4))
    magnitude = np.abs(samples)
    if scaling == "winsorised-rms":
        magnitude = np.minimum(magnitude, np.percentile(magnitude, WINSOR_PERCENTILE))
    energy = np.square(magnitude).mean((0, 1), dtype=np.float64)
    if scaling == "rms-per-encoding":
        return np.sqrt(np.bincount(sampling.coordinates[0], energy) / np.bincount(sampling.coordinates[0]))
    return np.sqrt(energy.mean(keepdims=True))


def _as_pairs(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.complex64).view(np.float32).reshape(*values.shape, 2)


def _coil_preconditioner(maps: np.ndarray) -> np.ndarray:
    """``(X, K, C)``: each plane's K strongest coil combinations, scaled to about equal strength."""
    flat = maps.reshape(*maps.shape[:2], -1)
    strength, vectors = np.linalg.eigh(flat @ flat.conj().swapaxes(1, 2) / flat.shape[2])
    mixing = vectors.conj().swapaxes(1, 2) / np.sqrt(strength + COIL_DAMPING)[:, :, None]
    return mixing[:, -MODEL_COILS:]


def _sample_weights(maps: np.ndarray, sampling: Sampling) -> np.ndarray:
    """``(N,)``: one over each sample's overlap with its frame's samples, which brings A^H W A close to a projection."""
    some = maps[:: max(1, len(maps) // 16)]
    overlap = np.square(np.abs(scipy.fft.fft2(some[:, :, None] * some[:, None].conj()))).sum((0, 1, 2))
    kernel = scipy.fft.rfft2(overlap / max(overlap[0, 0], TINY))
    crowding = scipy.fft.irfft2(scipy.fft.rfft2(sampling.mask.astype(np.float32)) * kernel, s=overlap.shape)
    return 1 / np.maximum(crowding.ravel()[sampling.index], 1)
