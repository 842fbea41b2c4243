"""Random undersampled slabs: a random plane seen through random coils, sampling and noise."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.fourier import to_image, to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern
from flowinfer.train.simulation.random_plane import Plane, log_uniform, random_plane
from flowinfer.train.simulation.variety import Variety

RATES = (1.5, 52.0)
MIN_FRAMES = 3
MAX_RATE_2D = 14
MAX_RATE_PER_FRAME = 3.5
MIN_COVERAGE = 0.15
"""About the least of k-space that the patterns below cover with all their frames."""


@dataclass(frozen=True)
class Slab:
    samples: np.ndarray
    """``(X, C, N)``."""
    sampling: Sampling
    maps: np.ndarray
    """The true maps, ``(X, C, Z, Y)``."""
    images: np.ndarray
    """The truth, ``(V, T, X, Z, Y)``; zeros where there is none."""
    vessels: np.ndarray
    """``(X, Z, Y)``, the share of each voxel that is flowing blood."""
    venc_cm_s: tuple[float, ...] = (150.0,)
    """One for all directions, or one each."""


def simulate_slab(
    mask: np.ndarray,
    readout: int,
    coils: int,
    snr: float,
    rng: np.random.Generator,
    max_inflow: float = 1,
    share_dephased: float = 0,
) -> Slab:
    """A slab of ``readout`` positions for ``mask (V, T, Z, Y)``.

    ``snr`` is that of typical tissue in a fully sampled frame; at 0 the slab holds only air.
    """
    encodings, frames, partitions, lines = mask.shape
    shape = (readout, partitions, lines)
    if min(readout, partitions) == 1:
        plane = random_plane(encodings, frames, readout * partitions, lines, rng, max_inflow)
    else:
        plane = _extruded(random_plane(encodings, frames, partitions, lines, rng, max_inflow), readout, rng)
    images = plane.images.reshape(encodings, frames, *shape) * (snr > 0)
    if snr and share_dephased and rng.random() < share_dephased:
        images = _dephased(images, rng)
    maps, sampling = surface_coils(coils, shape, rng), Sampling.from_mask(mask)
    samples = Sense(maps).forward(images, sampling)
    if rng.random() < 0.3:  # Breathing and drift make each readout a little inconsistent with the rest.
        samples *= 1 + log_uniform(rng, 0.003, 0.03) * complex_noise(samples.shape[-1:], rng)
    samples += complex_noise(samples.shape, rng) * (0.8 / snr if snr else 1)
    return Slab(samples, sampling, maps, images, plane.vessels.reshape(shape) * (snr > 0))


def _extruded(plane: Plane, readout: int, rng: np.random.Generator) -> Plane:
    """A stack ``(X Z, Y)`` of copies of ``plane`` that slide along a bent path, and change a little in brightness."""
    x = np.arange(readout)[:, None] - rng.uniform(0, readout)
    shift = x * rng.normal(0, 0.5, 2) + x**2 * rng.normal(0, 0.06, 2)
    kz, ky = ((np.arange(size) - size // 2) / size for size in plane.vessels.shape)
    ramp = np.exp(-2j * np.pi * (shift[:, 0, None, None] * kz[:, None] + shift[:, 1, None, None] * ky))
    texture = scipy.ndimage.gaussian_filter(rng.standard_normal(ramp.shape, np.float32), 1)
    images = to_image(to_kspace(plane.images)[:, :, None] * ramp.astype(np.complex64))
    images *= np.exp(rng.uniform(0, 0.6) * texture)
    vessels = to_image(to_kspace(plane.vessels) * ramp).real.clip(0, 1).astype(np.float32)
    return Plane(images.reshape(*images.shape[:2], -1, len(ky)), vessels.reshape(-1, len(ky)))


def _dephased(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give dark voxels a floor of signal whose phase is random in the flow encodings, as lungs have in stored images.

    Without such planes a model takes the encodings' magnitudes for equal everywhere, and moves the rest into vessels.
    """
    floor = log_uniform(rng, 0.04, 0.25)
    magnitude = np.hypot(np.abs(images), np.float32(floor))
    spread_rad = np.minimum(floor / np.maximum(np.abs(images[0]), 1e-3), 4)
    surroundings = scipy.ndimage.gaussian_filter(images[0].mean(0), 4)
    phase = np.angle(np.where(np.abs(images[0]) > floor / 2, images, surroundings))
    phase[1:] += 0.8 * spread_rad * rng.standard_normal(images[1:].shape, np.float32)
    return magnitude * np.exp(1j * phase)


def training_slab(voxel_frames: int, variety: Variety, rng: np.random.Generator) -> Slab:
    """A slab of about ``voxel_frames`` voxels times frames, drawn from the range of scans that users make."""
    is_2d = rng.random() < variety.share_2d
    encodings = int(rng.choice([1, 2, 3, 4], p=[0.08, 0.62, 0.05, 0.25] if is_2d else [0.02, 0.05, 0.03, 0.9]))
    frames = int(rng.integers(10, 27) if rng.random() < 0.85 else log_uniform(rng, MIN_FRAMES, 50))
    frames = variety.frames or frames
    voxels = max(voxel_frames / frames / (1 if is_2d else variety.readout), 400)
    height = max(8, round((voxels / log_uniform(rng, 1, variety.max_aspect_2d if is_2d else 5)) ** 0.5))
    lines = round(voxels / height)
    if not is_2d and rng.random() < 0.1:
        height, lines = lines, height

    mask = training_mask((encodings, frames, 1 if is_2d else height, lines), variety, rng)
    coils = int(rng.integers(5, 15) if rng.random() < 0.92 else rng.integers(1, 5))
    snr = 0 if rng.random() < 0.015 else log_uniform(rng, 8, 60) if rng.random() < 0.92 else log_uniform(rng, 2, 300)
    # A thick slab saturates blood on its way in, so inflow shows less there.
    max_inflow = variety.max_inflow ** (1 if is_2d else 0.3)
    share_dephased = variety.share_dephased * (1 if is_2d else 0.3)
    return simulate_slab(mask, height if is_2d else variety.readout, coils, snr, rng, max_inflow, share_dephased)


def training_mask(shape: tuple[int, int, int, int], variety: Variety, rng: np.random.Generator) -> np.ndarray:
    """A mask of ``shape (V, T, Z, Y)``, with the pattern and rate of ``variety`` or with random ones."""
    _, frames, partitions, lines = shape
    is_2d = partitions == 1
    pattern = variety.pattern or Pattern(
        rng.choice(list(Pattern)[:4], p=[0.4, 0.15, 0.33, 0.12] if is_2d else [0.62, 0.26, 0.07, 0.05])
    )
    if variety.rates:
        rate = rng.choice(variety.rates)
    elif pattern is Pattern.REGULAR:
        rate = rng.uniform(2, 4 if is_2d else 7)
    elif pattern in (Pattern.INTERLEAVED, Pattern.REAL_TIME):
        rate = rng.uniform(2, max(2, min(frames, 12 if is_2d else 20)))
    elif is_2d:
        rate = rng.uniform(2, max(2, min(MAX_RATE_2D, lines / 2.5)))
    else:
        rate = min(
            rng.uniform(8, RATES[1]) if rng.random() < 0.85 else log_uniform(rng, RATES[0], 8),
            MAX_RATE_PER_FRAME * frames,
        )
    mask = sampling_mask(pattern, shape, rate, rng)
    if not variety.pattern and rng.random() < 0.2:
        _thin_out(mask, rng)
    return mask


def _thin_out(mask: np.ndarray, rng: np.random.Generator) -> None:
    """Leave frames with unequal counts, as gating does, and sometimes cut one side off, as partial Fourier does."""
    keep = rng.random(mask.shape) < rng.uniform(rng.uniform(0.1, 0.9), 1, (1, mask.shape[1], 1, 1))
    if rng.random() < 0.3:
        keep[..., : int(mask.shape[3] * rng.uniform(0.1, 0.25))] = False
    if (mask & keep).any((1, 2, 3)).all():
        mask &= keep


def extreme_slab(rng: np.random.Generator) -> Slab:
    """A slab from the corners of what is accepted, mostly far from training, for checks of stability."""
    is_2d = rng.random() < 0.25
    encodings, frames = int(rng.integers(1, 8)), round(log_uniform(rng, MIN_FRAMES, 60))
    height, lines = round(log_uniform(rng, 2, 32)), round(log_uniform(rng, 4, 96))
    shape = (encodings, frames, 1 if is_2d else height, lines)
    pattern = Pattern(rng.choice(list(Pattern)[:4]))
    highest = min(50, shape[2] * lines, lines if pattern is Pattern.INTERLEAVED else 50)
    mask = sampling_mask(pattern, shape, log_uniform(rng, 2, highest), rng)
    if rng.random() < 0.3:
        _thin_out(mask, rng)
    snr = 0 if rng.random() < 0.1 else log_uniform(rng, 0.5, 1000)
    slab = simulate_slab(mask, height if is_2d else 1, round(log_uniform(rng, 1, 16)), snr, rng)
    samples = slab.samples
    if rng.random() < 0.1:  # A dead coil.
        samples[:, 0] = 0
    if rng.random() < 0.1:  # A spike from a loose contact.
        samples[..., rng.integers(samples.shape[2])] += log_uniform(rng, 1, 100) * np.abs(samples).max()
    samples *= np.float32(log_uniform(rng, 1e-12, 1e12))
    return slab
