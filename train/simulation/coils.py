"""Receive coils and their noise."""

import numpy as np

from flowinfer.runtime.solve.sense import normalise_maps


def complex_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return white noise with a variance of 1."""
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0] * np.float32(0.5**0.5)


def turned(phase_rad: np.ndarray) -> np.ndarray:
    """Return ``exp(i phase_rad)`` in single precision, several times faster than the complex exponential does."""
    values = np.empty(phase_rad.shape, np.complex64)
    phase_rad = phase_rad.astype(np.float32, copy=False)
    values.real, values.imag = np.cos(phase_rad), np.sin(phase_rad)
    return values


def surface_coils(count: int, shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    """Return maps ``(C, Z, Y, X)`` with a root sum of squares of 1, for loops round a body of ``shape (Z, Y, X)``."""
    # In units of the longest side. A slab is thin against the body, so coils vary less across it.
    extent = np.array(shape) / max(shape)
    extent = np.where(np.array(shape) > 1, extent ** rng.uniform(0.4, 1), 0)
    axes = [np.linspace(-0.5, 0.5, size) * length for size, length in zip(shape, extent, strict=True)]
    z, y, x = np.meshgrid(*(axis.astype(np.float32) for axis in axes), indexing="ij", sparse=True)
    loop_radius, falloff = rng.uniform(0.12, 0.45), rng.uniform(0.8, 1.5)
    # A 2D slice may be ringed by its coils; a 3D slab has them round the readout axis.
    ring_in_slice = shape[0] == 1 and rng.random() < 0.7
    maps = []
    for angle in 2 * np.pi * (np.arange(count) + rng.uniform(-0.4, 0.4, count)) / count + rng.uniform(0, 2 * np.pi):
        along, across, up = rng.uniform(-0.35, 0.35), np.cos(angle), np.sin(angle)
        across, up = np.array([across, up]) / max(abs(across), abs(up)) ** 0.7
        reach_z, reach_y, reach_x = np.maximum(extent / 2, 0.2) + rng.uniform(0.05, 0.25)
        centre = (across * reach_x, along, up * reach_y) if ring_in_slice else (along, across * reach_z, up * reach_y)
        dx, dz, dy = x - np.float32(centre[0]), z - np.float32(centre[1]), y - np.float32(centre[2])
        winding = dy + 1j * (dx if ring_in_slice else dz)
        ramp = rng.normal(0, 1.2, 3).tolist()
        phase = np.angle(winding) + ramp[0] * x + ramp[1] * z + ramp[2] * y + rng.uniform(0, 2 * np.pi)
        strength = rng.uniform(0.7, 1.3) * (1 + (dx**2 + dz**2 + dy**2) / loop_radius**2) ** -falloff
        maps.append(strength * turned(phase))
    return normalise_maps(np.stack(maps).astype(np.complex64))[0]
