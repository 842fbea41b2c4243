"""From a slab's samples and maps to a model's inputs. Training calls this too, so it sees what is deployed."""

from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage

from flowinfer.runtime.fourier import TINY, unit_phase
from flowinfer.runtime.sampling import Sampling
from flowinfer.runtime.sense import Sense

MODEL_COILS = 8
COIL_DAMPING = 0.03


@dataclass(frozen=True)
class Prepared:
    inputs: dict[str, np.ndarray]
    """The model's inputs, for a batch of one slab."""
    unit: np.ndarray
    """Complex ``(X, Z, Y)``: the model's output times this is the image."""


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


def prepare(samples: np.ndarray, maps: np.ndarray, sampling: Sampling, static: np.ndarray) -> Prepared:
    """Remove what differs between scans (scale, background phase, coil layout) and precondition the data term.

    ``samples`` is ``(X, C, N)``, ``maps`` ``(X, C, Z, Y)`` and ``static`` ``(V, X, Z, Y)``.
    """
    magnitude = np.abs(static)
    # The mean weighted by brightness does not depend on how much of the plane is air.
    scale = np.square(magnitude).sum() / max(magnitude.sum(), TINY)
    image = static[0].reshape(-1, static.shape[-1])
    phase = unit_phase(scipy.ndimage.gaussian_filter(image, 1.5)).reshape(static.shape[1:])
    inverse_scale = np.float32(1 / scale if scale > TINY else 0)

    mixing = _coil_preconditioner(maps)
    maps = (mixing @ maps.reshape(*maps.shape[:2], -1)).reshape(len(maps), -1, *maps.shape[2:])
    samples = mixing @ samples * inverse_scale
    inputs = {
        "samples": _as_pairs(sampling.pack(samples.transpose(2, 0, 1)))[None],
        "ky": sampling.pack(sampling.coordinates[3].astype(np.int64)),
        "weights": sampling.pack(_sample_weights(maps, sampling))[None],
        "maps": _as_pairs(maps * phase[:, None])[None],
        "start": _as_pairs(static * (phase.conj() * inverse_scale))[None],
    }
    return Prepared(inputs, (phase * scale).astype(np.complex64))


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
