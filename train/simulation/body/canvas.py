"""The fine grid that a random body is drawn on, and its heartbeat."""

import numpy as np

FINE = 2
"""Bodies are drawn this much finer along every axis and then band-limited, which gives partial volumes and ringing."""


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def unit(vector: np.ndarray) -> np.ndarray:
    """Scale ``vector (3, ...)`` to a length of 1."""
    return (vector / np.sqrt(np.square(vector).sum(0))).astype(np.float32)


class Canvas:
    """The points of a fine grid, as one flat axis n. Lengths are in voxels along Y of the final grid."""

    def __init__(self, frames: int, shape: tuple[int, int, int], rng: np.random.Generator) -> None:
        self.rng, self.shape, self.is_2d = rng, shape, shape[0] == 1
        partitions, lines, readout = shape
        if self.is_2d:
            voxel = (rng.uniform(2, 5), 1, log_uniform(rng, 0.7, 1.2))
        else:
            voxel = (log_uniform(rng, 0.8, 1.4), 1, log_uniform(rng, 0.7, 1.3 if rng.random() < 0.75 else 3))
        # The readout runs on past a tile's ends, while Z and Y are periodic, as their k-space is.
        steps = [np.arange(FINE * partitions), np.arange(FINE * lines), np.arange(-1, FINE * readout)]
        self._axes = [(step / FINE * size).astype(np.float32) for step, size in zip(steps, voxel, strict=True)]
        self._limiters = [_periodic_limiter(partitions), _periodic_limiter(lines), _open_limiter(steps[2] / FINE)]
        self.extent = np.array([axis[-1] for axis in self._axes])
        self.fine_shape = tuple(map(len, steps))
        self.points = np.stack(np.meshgrid(*self._axes, indexing="ij")).reshape(3, -1)
        """``(3, n)``, along Z, Y and X."""
        self.plane_axes = (1, 2) if self.is_2d else (0, 1)
        self.plane_extent = self.extent[list(self.plane_axes)]
        # Prospective gating misses the end of the cycle, so the last frame need not lead into the first.
        coverage = 1.0 if rng.random() < 0.7 else rng.uniform(0.7, 1)
        self.time = ((np.arange(frames) + rng.random()) / frames * coverage).astype(np.float32)
        """``(T,)``, in heartbeats."""
        self.systole = rng.uniform(0.1, 0.3) if rng.random() < 0.7 else rng.random()

    def field(self, length: float, count: int = 1) -> np.ndarray:
        """Draw ``count`` smooth random fields ``(count, n)`` with a deviation of 1, that change over ``length``."""
        values = self.rng.standard_normal((*(np.ceil(self.extent / length).astype(int) + 3), count), np.float32)
        for axis in self._axes:
            bumps = np.exp(-np.square(axis[:, None] / length + 1 - np.arange(len(values), dtype=np.float32)) / 0.9)
            values = np.tensordot(values, bumps / np.linalg.norm(bumps, axis=1, keepdims=True), (0, 1))
        return values.reshape(count, -1)

    def place(self, margin: float = 0) -> np.ndarray:
        """Draw a point ``(3, 1)`` that keeps the share ``margin`` of the extent from the edges."""
        return (self.rng.uniform(margin, 1 - margin, 3) * self.extent).astype(np.float32)[:, None]

    def ellipsoid(self, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return coordinates ``(3, n)`` in which a randomly turned ellipsoid is the unit ball."""
        rotation = np.linalg.qr(self.rng.standard_normal((3, 3)))[0]
        return (rotation / radii[:, None]).astype(np.float32) @ (self.points - centre)

    def pulse(self, at: float, width: float) -> np.ndarray:
        """Draw a periodic pulse ``(T,)`` with a peak of 1, which rises faster than it falls."""
        lag = (self.time - at + 0.5) % 1 - 0.5
        spread = np.where(lag < 0, width, width * self.rng.uniform(1, 1.7))
        return np.exp(-0.5 * (lag / spread) ** 2).astype(np.float32)

    def waveform(self) -> np.ndarray:
        """Draw a flow curve ``(T,)``: arterial with back flow and a second wave, regurgitant, or venous."""
        rng = self.rng
        peak = self.systole + rng.normal(0, 0.03) if rng.random() < 0.75 else rng.random()
        wave = self.pulse(peak, log_uniform(rng, 0.03, 0.12))
        wave += rng.uniform(-0.35, 0.1) * self.pulse(peak + rng.uniform(0.15, 0.3), rng.uniform(0.02, 0.08))
        second = rng.uniform(-0.1, 0.4) * rng.random() if rng.random() < 0.88 else rng.uniform(-0.5, -0.1)
        wave += second * self.pulse(peak + rng.uniform(0.3, 0.7), rng.uniform(0.04, 0.15))
        if rng.random() < 0.08:  # An event as short as one frame, such as a valve's closing.
            wave += rng.choice([-1, 1]) * rng.uniform(0.2, 1) * (np.arange(len(wave)) == rng.integers(len(wave)))
        steady = rng.uniform(-0.03, 0.1) if rng.random() < 0.82 else rng.uniform(0.2, 1)
        return steady + (1 - steady) * wave

    def voxels(self, values: np.ndarray) -> np.ndarray:
        """Band-limit ``values (n, ...)``, real or complex, to the final grid ``(Z, Y, X, ...)``."""
        parts, done = np.ascontiguousarray(values).view(np.float32), 1
        for limiter in self._limiters:
            parts = limiter @ parts.reshape(done, limiter.shape[1], -1)
            done *= len(limiter)
        return parts.reshape(-1).view(values.dtype).reshape(*self.shape, *values.shape[1:])


def _periodic_limiter(size: int) -> np.ndarray:
    """Return the matrix ``(size, FINE size)`` that keeps the central ``size`` points of k-space."""
    lag = np.subtract.outer(FINE * np.arange(size), np.arange(FINE * size)) % (FINE * size)
    band = np.fft.ifftshift(np.abs(np.arange(FINE * size) - FINE * size // 2 + 0.25) <= size / 2)
    return np.fft.ifft(band).real[lag].astype(np.float32)


def _open_limiter(positions: np.ndarray) -> np.ndarray:
    """Return the sinc interpolation from fine ``positions`` to whole voxels, scaled to keep a constant."""
    weights = np.sinc(np.subtract.outer(np.arange(int(positions[-1]) + 1), positions))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
