"""Random undersampled tiles: a random body seen through random coils, sampling and noise."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.fourier import resize_centred
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense
from flowinfer.runtime.solve.static import TileData
from flowinfer.train.simulation.body.canvas import log_uniform
from flowinfer.train.simulation.body.volume import dephased, random_volume
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_sampling import MIN_FRAMES, UNDERSAMPLED, training_sampling
from flowinfer.train.simulation.variety import Variety

TISSUE_MAGNITUDE = 0.8
"""An SNR is that of tissue this bright, in a fully sampled frame, against the complex noise."""


@dataclass(frozen=True)
class LabelledTile:
    """Some readout positions of a scan, with their truth."""

    samples: np.ndarray
    """``(N, C, X)``."""
    sampling: Sampling
    maps: np.ndarray
    """The true maps, ``(C, Z, Y, X)``. They and the images reach beyond the field of view if the body does."""
    images: np.ndarray
    """The truth, ``(V, T, Z, Y, X)``; zeros where there is none."""
    vessels: np.ndarray
    """``(Z, Y, X)``, the share of each voxel that is flowing blood."""
    venc_cm_s: tuple[float, ...] = (150.0,)
    """One for all directions, or one each."""
    static: np.ndarray | None = None
    """The time-averaged images ``(V, Z, Y, X)``, if they have been found already."""

    def seen_through(self, data: TileData) -> "LabelledTile":
        """Return the tile as estimated maps show it: with their phase, and with some of the body that folds over."""
        plane, wide = data.maps.shape[1:3], self.maps.shape[1:3]
        places = [(np.arange(far) - far // 2 + size // 2) % size for size, far in zip(plane, wide, strict=True)]
        images = self.images * (data.maps[:, places[0][:, None], places[1]].conj() * self.maps).sum(0)
        if wide != plane:
            fold_z, fold_y = (np.eye(size, dtype=np.complex64)[:, to] for size, to in zip(plane, places, strict=True))
            images = np.einsum("az,by,vtzyx->vtabx", fold_z, fold_y, images, optimize=True)
        return replace(self, samples=data.samples, maps=data.maps, images=images, static=data.static)


@dataclass(frozen=True)
class Troubles:
    """How a simulated tile departs from the forward model."""

    max_inflow: float = 1
    is_dephased: bool = False
    fold_over: tuple[int, int] = (0, 0)
    """The voxels of body beyond each edge of the field of view, along Z and along Y."""
    breathing_voxels: float = 0
    """The shift that is left once breathing has been corrected."""
    jitter: float = 0
    """The relative change from readout to readout that drift and uneven heartbeats make."""
    noise_coupling: float = 0


def simulate_tile(
    sampling: Sampling, readout: int, coils: int, snr: float, rng: np.random.Generator, troubles: Troubles | None = None
) -> LabelledTile:
    """Draw a tile of ``readout`` positions. At an ``snr`` of 0 it holds only air."""
    troubles = troubles or Troubles()
    encodings, frames, partitions, lines = sampling.shape
    beyond_z, beyond_y = troubles.fold_over
    shape = (partitions + 2 * beyond_z, lines + 2 * beyond_y, readout)
    body = random_volume(encodings, frames, shape, rng, max_inflow=troubles.max_inflow, is_filled=beyond_y > 0)
    images = (dephased(body.images, rng) if troubles.is_dephased else body.images) * (snr > 0)
    maps = surface_coils(coils, shape, rng)
    sense = Sense(maps, (partitions, lines))
    samples = sense.forward(images, sampling)

    # Repeats average out whatever differs from readout to readout.
    spread = sampling.counts[:, None, None] ** -0.5
    if troubles.breathing_voxels:
        depth = rng.standard_normal((len(samples), 1, 1), np.float32) * spread
        samples += troubles.breathing_voxels * depth * sense.forward(_breathing_change(images, rng), sampling)
    samples *= 1 + troubles.jitter * complex_noise((len(samples), 1, 1), rng) * spread
    noise = complex_noise(samples.shape, rng)
    if troubles.noise_coupling:
        noise += troubles.noise_coupling / coils**0.5 * complex_noise((coils, coils), rng) @ noise
    samples += noise * spread * (TISSUE_MAGNITUDE / snr if snr else 1)

    vessels = resize_centred(body.vessels, (partitions, lines), (0, 1)) * (snr > 0)
    return LabelledTile(samples, sampling, maps, images, vessels)


def _breathing_change(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``(V, 1, Z, Y, X)``: how the images change when one side of the body moves by a voxel."""
    still = images.mean(1, keepdims=True)
    slopes = [scipy.ndimage.correlate1d(still, [-0.5, 0, 0.5], axis, mode="nearest") for axis in (2, 3, 4)]
    reach = np.linspace(rng.random(), rng.random(), still.shape[3], dtype=np.float32)[:, None]
    return reach * np.tensordot(rng.normal(0, [0.2, 0.5, 1]).astype(np.float32), slopes, 1)


def training_tile(voxel_frames: int, variety: Variety, rng: np.random.Generator, *, may_fold: bool) -> LabelledTile:
    """Draw a tile of about ``voxel_frames`` voxels times frames, from the range of scans that users make."""
    is_2d = rng.random() < variety.share_2d
    encodings = int(rng.choice([1, 2, 3, 4], p=[0.05, 0.7, 0.03, 0.22] if is_2d else [0.01, 0.04, 0.02, 0.93]))
    usual_frames = rng.integers(12, 37) if is_2d else rng.integers(10, 27)
    frames = int(usual_frames if rng.random() < 0.85 else log_uniform(rng, MIN_FRAMES, 50))
    frames = variety.frames or frames
    voxels = max(voxel_frames / frames / (1 if is_2d else variety.readout), 300)
    height = max(8, round((voxels / log_uniform(rng, 1, variety.max_aspect_2d if is_2d else 5)) ** 0.5))
    lines = round(voxels / height)
    if not is_2d and rng.random() < 0.1:
        height, lines = lines, height

    sampling = training_sampling((encodings, frames, 1 if is_2d else height, lines), variety, rng)
    coils = int(rng.integers(6, 15) if rng.random() < 0.92 else rng.integers(1, 6))
    snr = 0 if rng.random() < 0.01 else log_uniform(rng, 3.5, 40) if rng.random() < 0.88 else log_uniform(rng, 2, 300)
    troubles = _random_troubles(sampling, variety, rng)
    if not may_fold or coils < 6:
        troubles = replace(troubles, fold_over=(0, 0))
    return simulate_tile(sampling, height if is_2d else variety.readout, coils, snr, rng, troubles)


def _random_troubles(sampling: Sampling, variety: Variety, rng: np.random.Generator) -> Troubles:
    partitions, lines = sampling.shape[2:]
    is_2d = partitions == 1
    folds, breathes, is_coupled = rng.random(3) < variety.share_troubled
    beyond_z = 0 if is_2d or rng.random() < 0.6 else round(rng.uniform(0, 0.12) * partitions)
    return Troubles(
        # A thick slab saturates blood on its way in, so inflow shows less there.
        max_inflow=variety.max_inflow ** (1 if is_2d else 0.3),
        is_dephased=rng.random() < variety.share_dephased * (1 if is_2d else 0.2),
        fold_over=(beyond_z, round(rng.uniform(0.03, 0.2) * lines)) if folds else (0, 0),
        breathing_voxels=log_uniform(rng, 0.1, 0.8) if breathes else 0,
        jitter=log_uniform(rng, 0.002, 0.025) if rng.random() < 0.25 else 0,
        noise_coupling=rng.uniform(0.1, 0.35) if is_coupled else 0,
    )


def extreme_tile(rng: np.random.Generator) -> LabelledTile:
    """Draw a tile from the corners of what is accepted, mostly far from training, for checks of stability."""
    is_2d = rng.random() < 0.25
    encodings, frames = int(rng.integers(1, 8)), round(log_uniform(rng, MIN_FRAMES, 60))
    height, lines = round(log_uniform(rng, 2, 32)), round(log_uniform(rng, 4, 96))
    shape = (encodings, frames, 1 if is_2d else height, lines)
    pattern = UNDERSAMPLED[rng.integers(len(UNDERSAMPLED))]
    highest = min(50, shape[2] * lines, lines if pattern is Pattern.INTERLEAVED else 50)
    mask = sampling_mask(pattern, shape, log_uniform(rng, 2, highest), rng)
    thinned = mask & (rng.random(shape) < rng.uniform(0.1, 1, (1, frames, 1, 1)))
    if rng.random() < 0.3 and thinned.any((1, 2, 3)).all():
        mask = thinned
    snr = 0 if rng.random() < 0.1 else log_uniform(rng, 0.5, 1000)
    readout = height if is_2d else int(rng.integers(1, 4))
    tile = simulate_tile(Sampling.from_mask(mask), readout, round(log_uniform(rng, 1, 16)), snr, rng)
    samples = tile.samples
    if rng.random() < 0.1:  # A dead coil.
        samples[:, 0] = 0
    if rng.random() < 0.1:  # A spike from a loose contact.
        samples[rng.integers(len(samples))] += log_uniform(rng, 1, 100) * np.abs(samples).max()
    samples *= np.float32(log_uniform(rng, 1e-12, 1e12))
    return tile
