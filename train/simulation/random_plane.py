"""Random moving planes with flow, for training. They hold no anatomy, so a model cannot learn to expect any."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.fourier import resize_centred, to_image, to_kspace

FINE = 2
"""Planes are drawn this much finer and cut in k-space, which gives partial volumes and ringing."""


@dataclass(frozen=True)
class Plane:
    images: np.ndarray
    """Complex ``(V, T, H, W)``."""
    vessels: np.ndarray
    """``(H, W)``, the share of each voxel that is flowing blood."""


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


class _Canvas:
    """The fine grid, in voxels of the final one, and the shapes that are drawn on it."""

    def __init__(self, frames: int, height: int, width: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.size = np.array([height, width])
        self.shape = (FINE * height, FINE * width)
        self.row, self.column = np.indices(self.shape, np.float32) / FINE
        # Prospective gating misses the end of the cycle, so the last frame need not lead into the first.
        coverage = 1.0 if rng.random() < 0.7 else rng.uniform(0.7, 1)
        self.time = ((np.arange(frames) + rng.random()) / frames * coverage).astype(np.float32)
        self.systole = rng.uniform(0.1, 0.3) if rng.random() < 0.7 else rng.random()

    def field(self, length_voxels: float) -> np.ndarray:
        """A smooth random field with a deviation of about 1."""
        knots = self.rng.standard_normal((np.ceil(self.size / length_voxels) + 2).astype(int))
        rows, columns = (
            np.exp(
                -((np.linspace(0.5, 0.5 + size / length_voxels, FINE * size)[:, None] - np.arange(count)) ** 2) / 0.9
            )
            for size, count in zip(self.size, knots.shape, strict=True)
        )
        return (rows @ knots @ columns.T / 1.2).astype(np.float32)

    def ellipse(self, centre: np.ndarray, radii: tuple[float, float], angle: float) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates in which the ellipse is the unit disc."""
        row, column = self.row - float(centre[0]), self.column - float(centre[1])
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        return (row * cos + column * sin) / float(radii[0]), (column * cos - row * sin) / float(radii[1])

    def pulse(self, at: float, width: float) -> np.ndarray:
        """``(T, 1, 1)``, periodic, with a peak of 1; it rises faster than it falls."""
        lag = (self.time - at + 0.5) % 1 - 0.5
        spread = np.where(lag < 0, width, width * self.rng.uniform(1, 1.7))
        return np.exp(-0.5 * (lag / spread) ** 2).astype(np.float32)[:, None, None]

    def waveform(self) -> np.ndarray:
        """``(T, 1, 1)``: arterial, with back flow and a second wave, or now and then steady and venous."""
        rng = self.rng
        peak = self.systole + rng.normal(0, 0.03) if rng.random() < 0.75 else rng.random()
        wave = self.pulse(peak, log_uniform(rng, 0.03, 0.12))
        wave += rng.uniform(-0.35, 0.1) * self.pulse(peak + rng.uniform(0.15, 0.3), rng.uniform(0.02, 0.08))
        wave += (
            rng.uniform(-0.1, 0.4) * rng.random() * self.pulse(peak + rng.uniform(0.3, 0.7), rng.uniform(0.04, 0.15))
        )
        steady = rng.uniform(-0.02, 0.1) if rng.random() < 0.8 else rng.uniform(0.2, 0.8)
        return steady + (1 - steady) * wave


def random_plane(
    encodings: int, frames: int, height: int, width: int, rng: np.random.Generator, max_inflow: float = 1
) -> Plane:
    """``max_inflow`` is the most that fresh blood brightens a vessel over the cycle, beyond what its speed does."""
    canvas = _Canvas(frames, height, width, rng)
    tissue = _moving(_tissue(canvas), canvas)
    images = np.repeat(tissue[None], encodings, 0)
    vessels = np.zeros(canvas.shape, np.float32)
    steps = _encoding_steps(encodings, rng)
    blood = log_uniform(rng, 0.5, 2.5)
    count = 0 if rng.random() < 0.03 else rng.integers(1, 4 + height * width // 400)
    for _ in range(count):
        _add_vessel(images, vessels, steps, blood * rng.uniform(0.7, 1.3), max_inflow, canvas)

    longest = float(max(height, width))
    shading = np.exp(rng.uniform(0, 0.5) * canvas.field(longest * rng.uniform(0.3, 1)))
    background = rng.uniform(0, 2) * canvas.field(longest * rng.uniform(0.2, 1)) + rng.uniform(0, 2 * np.pi)
    offset_rad = log_uniform(rng, 0.01, 0.15) if rng.random() < 0.9 else rng.uniform(0.2, 0.8)
    for encoding, image in enumerate(images):
        eddy = offset_rad * canvas.field(longest) if encoding else 0
        image *= shading * np.exp(1j * (background + eddy))
    coarse = to_image(resize_centred(to_kspace(images), (height, width))) / FINE
    return Plane(coarse, scipy.ndimage.uniform_filter(vessels, FINE)[::FINE, ::FINE])


def _encoding_steps(encodings: int, rng: np.random.Generator) -> np.ndarray:
    """``(V, 3)``: each encoding's phase per unit of velocity over VENC."""
    if encodings == 4 and rng.random() < 0.08:
        return np.pi / 8**0.5 * np.array([[-1, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]], np.float32)
    axes = rng.permutation(3) if encodings > 2 or rng.random() < 0.2 else np.arange(3)
    return np.pi * np.vstack([np.zeros(3), np.eye(3)[axes], 2 * np.eye(3)[axes]])[:encodings].astype(np.float32)


def _tissue(canvas: _Canvas) -> np.ndarray:
    """Complex ``(H, W)``: a body with a fatty rim, overlapping organs, texture and steps in phase."""
    rng, size = canvas.rng, canvas.size
    tissue = np.full(canvas.shape, rng.uniform(0.3, 0.9), np.complex64)
    for _ in range(rng.integers(3, 10 + size.prod() // 150)):
        radius = log_uniform(rng, 1, 0.3 * size.max() + 1)
        u, v = canvas.ellipse(rng.random(2) * size, (radius, radius * log_uniform(rng, 0.3, 3)), rng.uniform(0, np.pi))
        level = rng.uniform(0, 0.12) if rng.random() < 0.25 else rng.uniform(0.2, 1.2)
        tissue[u**2 + v**2 < 1] = level * np.exp(1j * rng.normal(0, 0.15 if rng.random() < 0.8 else 1.5))
    # The body often runs past the edges of a slab.
    radii = size * np.where(rng.random(2) < (0.6, 0.15), rng.uniform(0.6, 2, 2), rng.uniform(0.3, 0.52, 2))
    u, v = canvas.ellipse(size * rng.normal(0.5, 0.03, 2), (radii[0], radii[1]), rng.normal(0, 0.05))
    outline = np.hypot(u, v) + 0.04 * canvas.field(10)
    if rng.random() < 0.7:
        tissue[outline > rng.uniform(0.8, 0.95)] = log_uniform(rng, 0.6, 2.5) * np.exp(1j * rng.normal(0, 0.7))
    tissue[outline > 1] = 0
    return tissue * np.exp(
        rng.uniform(0, 0.25) * canvas.field(rng.uniform(1, 3)) + rng.uniform(0, 0.2) * canvas.field(6)
    )


def _moving(tissue: np.ndarray, canvas: _Canvas) -> np.ndarray:
    """``(T, H, W)``: one region of ``tissue`` is displaced with the heart beat."""
    rng = canvas.rng
    if rng.random() < 0.25:
        return np.repeat(tissue[None], len(canvas.time), 0)
    radius = rng.uniform(3, 0.25 * canvas.size.max() + 3)
    u, v = canvas.ellipse(rng.uniform(0.2, 0.8, 2) * canvas.size, (radius, radius), 0)
    reach = FINE * log_uniform(rng, 0.3, 3) * np.exp(-((u**2 + v**2) ** 2))
    amount = reach * canvas.pulse(canvas.systole + rng.uniform(0, 0.2), rng.uniform(0.08, 0.2))
    squeeze, shift = rng.normal(0, 1), rng.normal(0, 0.6, 2)
    source = [
        FINE * canvas.row + amount * (shift[0] + squeeze * u),
        FINE * canvas.column + amount * (shift[1] + squeeze * v),
    ]
    return scipy.ndimage.map_coordinates(tissue, source, order=1, mode="nearest")


def _add_vessel(
    images: np.ndarray, vessels: np.ndarray, steps: np.ndarray, brightness: float, max_inflow: float, canvas: _Canvas
) -> None:
    """Draw a pulsing vessel or chamber into ``images (V, T, H, W)`` and mark it in ``vessels (H, W)``."""
    rng = canvas.rng
    radius = min(rng.uniform(2.5, 8) if rng.random() < 0.6 else rng.uniform(0.8, 3), 0.45 * canvas.size.min() + 0.5)
    # A vessel that lies in the plane is a long ellipse, and its flow runs along it.
    stretch = rng.uniform(1, 1.4) if rng.random() < 0.6 else log_uniform(rng, 1.4, 6)
    angle = rng.uniform(0, np.pi)
    u, v = canvas.ellipse(rng.uniform(0.12, 0.88, 2) * canvas.size, (radius * stretch, radius), angle)
    v = v + rng.normal(0, 0.25) * (stretch - 1) * u**2
    near = np.nonzero(u**2 + v**2 < (1.3 + 1.5 / radius) ** 2)
    u, v = u[near], v[near]

    def wave() -> np.ndarray:
        return canvas.waveform()[:, 0]

    def local_field() -> np.ndarray:
        return canvas.field(max(1.5, radius * rng.uniform(0.7, 2)))[near]

    pulse = wave()
    drift = rng.normal(0, 0.5, 2) * rng.random() / max(radius, 1.5)
    swell = 1 + rng.uniform(0, 0.12) * pulse
    u, v = (u - float(drift[0]) / stretch * pulse) / swell, (v - float(drift[1]) * pulse) / swell
    distance = np.hypot(u, v)
    inside = np.clip(0.5 + (1 - distance) * radius * FINE, 0, 1)
    profile = np.clip(1 - np.minimum(distance, 1) ** log_uniform(rng, 1.8, 9), 0, 1)

    axial = pulse * (1 + rng.normal(0, 0.2) * u + rng.normal(0, 0.2) * v)
    if rng.random() < 0.4:  # The wall layer leads the core.
        axial += rng.uniform(0, 0.6) * (distance**2 - 0.4) * (np.roll(pulse, -1, 0) - pulse)
    if rng.random() < 0.15:  # A jet.
        spread = max(rng.uniform(0.2, 0.5), 0.8 / radius)
        axial *= 0.25 + np.exp(-((u - rng.normal(0, 0.25)) ** 2 + (v - rng.normal(0, 0.25)) ** 2) / spread**2)
    tilt = np.arccos(1 / stretch) * rng.random() ** 0.3 + rng.normal(0, 0.6) * rng.random() * u
    swirl = rng.normal(0, 0.3) * rng.random() * (pulse if rng.random() < 0.5 else wave())
    along, across = axial * np.sin(tilt) - swirl * v, swirl * u
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    velocity = np.stack([axial * np.cos(tilt), along * cos - across * sin, along * sin + across * cos])
    if rng.random() < 0.5:  # Secondary flow.
        velocity += rng.uniform(0, 0.25) * wave() * np.stack([local_field() for _ in range(3)])[:, None]
    if rng.random() < 0.3:  # Encodings need not follow the plane's axes.
        velocity = np.tensordot(np.linalg.qr(rng.standard_normal((3, 3)))[0], velocity, 1)
    kind = rng.random()
    peak_over_venc = (
        rng.uniform(0.4, 1) if kind < 0.65 else rng.uniform(0.05, 0.4) if kind < 0.88 else rng.uniform(1, 1.7)
    )
    velocity *= rng.choice([-1, 1]) * peak_over_venc * profile

    inflow = 1 + rng.uniform(-0.1, 0.8) * rng.random() * np.abs(pulse) * (0.5 + 0.5 * profile)
    if max_inflow > 1 and rng.random() < 0.8:  # Unsaturated blood arrives with the pulse, and fades slowly.
        fresh = canvas.pulse(canvas.systole + rng.uniform(0, 0.1), rng.uniform(0.04, 0.1))[:, 0]
        fresh = np.maximum(fresh, rng.random() * canvas.pulse(canvas.systole + rng.uniform(0.1, 0.35), 0.15)[:, 0])
        inflow *= max_inflow ** (rng.random() * (fresh - 0.5) * (1 - rng.uniform(0, 0.6) * (1 - profile)))
    signal = brightness * inflow * np.exp(rng.uniform(0, 0.12) * local_field() + 1j * rng.normal(0, 0.15))
    flow_phase = np.tensordot(steps, velocity, 1)
    if rng.random() < 0.4:  # A reference that is not flow-compensated.
        flow_phase += np.tensordot(rng.normal(0, 0.4, 3), velocity, 1)
    region = np.s_[..., near[0], near[1]]
    images[region] = images[region] * (1 - inside) + inside * signal * np.exp(1j * flow_phase.astype(np.float32))
    vessels[near] = np.maximum(vessels[near], inside.mean(0))
