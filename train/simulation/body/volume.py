"""A random body as the images of a flow scan."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.train.simulation.body.blood import Blood, random_chamber, random_vessel
from flowinfer.train.simulation.body.canvas import Canvas, log_uniform
from flowinfer.train.simulation.body.tissue import beating, still_tissue
from flowinfer.train.simulation.coils import turned

CHAMBER_SHARE = 0.45
"""A chamber counts this much beside a vessel, so that its many slow voxels do not rule the loss."""


@dataclass(frozen=True)
class Volume:
    images: np.ndarray
    """Complex ``(V, T, Z, Y, X)``. Tissue and blood have a magnitude of about 1."""
    vessels: np.ndarray
    """``(Z, Y, X)``, the share of each voxel that is flowing blood."""


def random_volume(
    encodings: int,
    frames: int,
    shape: tuple[int, int, int],
    rng: np.random.Generator,
    *,
    max_inflow: float = 1,
    is_filled: bool = False,
) -> Volume:
    """Draw a body of ``shape (Z, Y, X)``. One that ``is_filled`` reaches the edges along Y."""
    canvas = Canvas(frames, shape, rng)
    images = np.repeat(beating(still_tissue(canvas, is_filled=is_filled), canvas)[None], encodings, 0)
    vessels = np.zeros(images.shape[1], np.float32)
    steps_rad, brightness = _encoding_steps(encodings, rng), log_uniform(rng, 0.5, 2.5)

    def add(blood: Blood, share: float) -> None:
        _draw(images, blood, steps_rad, brightness * rng.uniform(0.75, 1.25), canvas)
        vessels[blood.near] += blood.inside.mean(1) * (share - vessels[blood.near])

    if rng.random() < 0.97:
        area = int(canvas.plane_extent.prod())
        for _ in range(rng.choice(3, p=[0.55, 0.35, 0.1])):
            add(random_chamber(canvas), CHAMBER_SHARE)
        for _ in range(rng.integers(1, 4 + area // 700)):
            add(random_vessel(canvas, max_inflow), 1)

    longest = float(canvas.extent.max())
    shading = np.exp(rng.uniform(0, 0.4) * canvas.field(longest * rng.uniform(0.3, 1))[0])
    background_rad = rng.uniform(0, 1.5) * canvas.field(longest * rng.uniform(0.25, 1))[0] + rng.uniform(0, 2 * np.pi)
    eddy_rad = log_uniform(rng, 0.01, 0.15) if rng.random() < 0.9 else rng.uniform(0.2, 0.8)
    phases_rad = background_rad + eddy_rad * canvas.field(longest, encodings)
    voxels = [
        canvas.voxels(image) * canvas.voxels(shading * turned(phase_rad))[..., None]
        for image, phase_rad in zip(images, phases_rad, strict=True)
    ]
    return Volume(np.ascontiguousarray(np.moveaxis(np.stack(voxels), 4, 1)), canvas.voxels(vessels).clip(0, 1))


def _encoding_steps(encodings: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``(V, 3)``: each encoding's phase for a velocity of one VENC along Z, Y and X."""
    if encodings == 4 and rng.random() < 0.08:  # Balanced encoding.
        steps = np.pi / 8**0.5 * np.array([[-1, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])
    else:
        axes = np.eye(3)[rng.permutation(3) if encodings > 2 or rng.random() < 0.2 else np.arange(3)]
        steps = np.pi * np.vstack([np.zeros(3), axes, 2 * axes])[:encodings]
        if encodings == 2 and rng.random() < 0.2:  # Two-sided encoding.
            steps -= steps.mean(0)
    if encodings > 2 and rng.random() < 0.2:  # Encodings need not follow the axes of the image.
        steps = steps @ np.linalg.qr(rng.standard_normal((3, 3)))[0]
    if rng.random() < 0.3:  # A reference that is not flow-compensated.
        steps += rng.normal(0, 0.4, 3)
    return steps.astype(np.float32)


def _draw(images: np.ndarray, blood: Blood, steps_rad: np.ndarray, brightness: float, canvas: Canvas) -> None:
    """Draw ``blood`` and its wall into ``images (V, n, T)``."""
    rng = canvas.rng
    texture = rng.uniform(0, 0.12) * canvas.field(log_uniform(rng, 1.5, 10))[0, blood.near, None]
    magnitude = brightness * blood.inside * blood.inflow * np.exp(texture)
    wall = rng.uniform(0.2, 0.9) * (blood.wall - blood.inside)
    # Turbulence dephases fast blood, most in the encoding along which it flows.
    dephasing = rng.uniform(0, 0.08) if rng.random() < 0.12 else 0
    offset_rad = rng.normal(0, 0.15)
    for image, phase_rad in zip(images, np.tensordot(steps_rad, blood.velocity, 1), strict=True):
        own = magnitude / (1 + dephasing * np.square(phase_rad)) if dephasing else magnitude
        image[blood.near] = image[blood.near] * (1 - blood.wall) + wall + own * turned(phase_rad + offset_rad)


def dephased(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give dark voxels a floor of signal whose phase is random in the flow encodings, as lungs have in stored images.

    Without such examples a model takes the encodings' magnitudes for equal everywhere, and moves the rest into vessels.
    """
    floor = log_uniform(rng, 0.04, 0.25)
    magnitude = np.hypot(np.abs(images), np.float32(floor))
    spread_rad = np.minimum(floor / np.maximum(np.abs(images[0]), 1e-3), 4)
    surroundings = scipy.ndimage.gaussian_filter(images[0].mean(0), 4)
    phase_rad = np.angle(np.where(np.abs(images[0]) > floor / 2, images, surroundings))
    phase_rad[1:] += 0.8 * spread_rad * rng.standard_normal(images[1:].shape, np.float32)
    return magnitude * turned(phase_rad)
