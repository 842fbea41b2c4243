"""Random vessels and heart chambers, with their flow."""

from dataclasses import dataclass

import numpy as np

from flowinfer.train.simulation.body.canvas import FINE, Canvas, log_uniform, unit

STREAK_WAVES = 12


@dataclass(frozen=True)
class Blood:
    """One vessel or chamber, on the m points of the canvas that are near it."""

    near: np.ndarray
    """``(m,)``, indices into the canvas."""
    inside: np.ndarray
    """``(m, T)``, the share of each point that is blood."""
    velocity: np.ndarray
    """``(3, m, T)``, over the VENC."""
    inflow: np.ndarray
    """``(m, T)``, how much the blood is brighter for flowing."""
    wall: np.ndarray
    """``(m, T)``, the share of each point that is blood or its wall."""


def random_vessel(canvas: Canvas, max_inflow: float) -> Blood:
    """Draw a curved, pulsing tube in any direction. ``max_inflow`` is the most that fresh blood brightens it."""
    rng = canvas.rng
    wide = rng.uniform(2.5, 11 if canvas.is_2d else 7.5)
    radius = min(wide if rng.random() < 0.65 else rng.uniform(0.8, 3), 0.4 * float(canvas.plane_extent.min()) + 0.5)
    along, tangent, across = _centre_line(canvas, radius)
    # A stenosis or an aneurysm, through which the flow is conserved.
    width = np.exp(rng.normal(0, 0.15) * np.sin(along / (radius * rng.uniform(1, 4)) + rng.uniform(0, 2 * np.pi)))
    across = across / (radius * width)
    across *= 1 + rng.uniform(0, 0.1) * canvas.field(1.5 * radius + 1)[0]
    near = np.flatnonzero(np.square(across).sum(0) < (1.25 + 1.5 / radius) ** 2)
    along, width, tangent, across = along[near, None], width[near, None], tangent[:, near, None], across[:, near, None]

    pulse = canvas.waveform()
    drift = rng.normal(0, 0.5, (3, 1, 1)).astype(np.float32) * rng.random() / max(radius, 1.5)
    drift = drift - tangent * (drift * tangent).sum(0)
    across = (across - drift * pulse) / (1 + rng.uniform(0, 0.12) * rng.random() ** 0.5 * pulse)
    distance = np.sqrt(np.square(across).sum(0))
    # Some profiles are blunt up to the wall, where a boundary layer is thinner than a voxel.
    profile = 1 - np.minimum(distance * rng.uniform(0.93, 1.03), 1) ** log_uniform(rng, 1.8 if radius < 3 else 2.3, 16)

    axial = _axial_speed(canvas, pulse, along, across, distance, radius) / width**2
    swirl = rng.normal(0, 0.4) * rng.random() * (pulse if rng.random() < 0.5 else canvas.waveform())
    turning = np.stack([tangent[i - 2] * across[i - 1] - tangent[i - 1] * across[i - 2] for i in range(3)])
    velocity = axial * tangent + swirl * turning
    if rng.random() < 0.8:
        velocity += rng.uniform(0, 0.2) * _eddies(canvas, near, max(1.2, radius * log_uniform(rng, 0.4, 2)))
    kind = rng.random()
    peak = rng.uniform(0.3, 0.95) if kind < 0.72 else rng.uniform(0.05, 0.3) if kind < 0.9 else rng.uniform(1, 1.9)
    velocity *= peak * profile

    inflow = 1 + rng.uniform(-0.1, 0.8) * rng.random() ** 2 * np.abs(pulse) * (0.5 + 0.5 * profile)
    if max_inflow > 1 and rng.random() < 0.7:  # Unsaturated blood arrives with the pulse, and fades slowly.
        fresh = canvas.pulse(canvas.systole + rng.uniform(0, 0.1), rng.uniform(0.04, 0.1))
        fresh = np.maximum(fresh, rng.random() * canvas.pulse(canvas.systole + rng.uniform(0.1, 0.35), 0.15))
        inflow *= np.exp(
            float(np.log(max_inflow)) * rng.random() * (fresh - 0.5) * (1 - rng.uniform(0, 0.6) * (1 - profile))
        )
    depth = (1 - distance) * radius
    return Blood(near, _share(depth), velocity, inflow, _share(depth + rng.uniform(0, 0.9) * (rng.random() < 0.5)))


def random_chamber(canvas: Canvas) -> Blood:
    """Draw a lumpy ball that contracts, with a thick wall, and with vortices as it fills and empties."""
    rng = canvas.rng
    radius = rng.uniform(3, 0.3 * float(canvas.plane_extent.min()) + 4)
    distance = np.linalg.norm(canvas.ellipsoid(canvas.place(0.15), radius * np.exp(rng.normal(0, 0.25, 3))), axis=0)
    lumps, give = canvas.field(radius, 2)
    depth, thickness = (1 - distance + 0.12 * lumps) * radius, rng.uniform(0.5, 3)
    near = np.flatnonzero(depth > -thickness - 1)
    squeeze = canvas.pulse(canvas.systole + rng.uniform(0.05, 0.25), rng.uniform(0.1, 0.2))
    travel = min(3.5, rng.uniform(0, 0.3) * radius) * np.abs(1 + 0.4 * give[near, None]) * squeeze
    depth = depth[near, None] - travel
    velocity = log_uniform(rng, 0.04, 0.35) * _eddies(canvas, near, radius * rng.uniform(0.5, 1.5))
    velocity *= np.clip(depth / rng.uniform(0.5, 0.7 * radius), 0, 1)
    return Blood(near, _share(depth), velocity, np.ones_like(depth), _share(depth + thickness + 0.4 * travel))


def _share(depth: np.ndarray) -> np.ndarray:
    """Return the share of a fine point that lies within a surface, from its ``depth`` below it."""
    return np.clip(0.5 + FINE * depth, 0, 1)


def _centre_line(canvas: Canvas, radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw an arc. Return each point's length along it ``(n,)``, its tangent ``(3, n)``, and the offset from it."""
    rng = canvas.rng
    direction = rng.standard_normal((3, 1))
    if rng.random() < 0.6:  # Scans are planned so that the great vessels cross their planes.
        direction[0 if canvas.is_2d else 2] = rng.choice([-1, 1]) * rng.uniform(2, 12)
    direction = unit(direction)
    inward = unit(np.cross(direction, rng.standard_normal((3, 1)), axis=0))
    bend_radius = radius * log_uniform(rng, 2, 40) + 2
    offset = canvas.points - canvas.place(0.15) - bend_radius * inward
    angle = np.arctan2((direction * offset).sum(0), -(inward * offset).sum(0))
    cos, sin = np.cos(angle), np.sin(angle)
    return bend_radius * angle, direction * cos + inward * sin, offset - bend_radius * (direction * sin - inward * cos)


def _axial_speed(
    canvas: Canvas, pulse: np.ndarray, along: np.ndarray, across: np.ndarray, distance: np.ndarray, radius: float
) -> np.ndarray:
    """Draw the speed ``(m, T)`` along a vessel, before its profile: skewed, travelling, and now and then a jet."""
    rng = canvas.rng

    def skew(spread: float) -> np.ndarray:
        return np.tensordot(rng.normal(0, spread, 3).astype(np.float32), across, 1)

    change = (np.roll(pulse, -1) - np.roll(pulse, 1)) / 2
    speed = pulse * (1 + skew(0.2)) + skew(0.15) * rng.random() * canvas.waveform()
    speed -= rng.uniform(0, 0.02) * np.clip(along, -30, 30) * change
    if rng.random() < 0.5:  # The layer at the wall leads the core.
        speed += rng.uniform(0, 0.9) * (np.square(distance) - 0.4) * change
    if rng.random() < 0.6:  # Bends shed streaks of fast and slow blood, most of all as the flow slows down.
        late = canvas.pulse(canvas.systole + rng.uniform(0.05, 0.2), rng.uniform(0.04, 0.12))
        speed *= 1 + rng.uniform(0, 0.22) * _streaks(along, across * radius, rng)
        speed += rng.uniform(0, 0.12) * _streaks(along, across * radius, rng) * late
    if rng.random() < 0.15:
        spread = max(rng.uniform(0.2, 0.6), 0.8 / radius)
        squares = np.square(across - rng.normal(0, 0.2, (3, 1, 1)).astype(np.float32)).sum(0) / spread**2
        speed *= rng.uniform(-0.1, 0.4) + np.exp(-(np.minimum(squares, 20) ** rng.uniform(1, 2.5)))
    return speed


def _streaks(along: np.ndarray, offset: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a pattern ``(m, 1)`` with a deviation of 1, a voxel or two across and longer along the vessel."""
    width = log_uniform(rng, 0.7, 2.5)
    places = np.vstack([offset[..., 0] / width, along.T / (width * log_uniform(rng, 1, 8))]).astype(np.float32)
    frequencies = rng.standard_normal((STREAK_WAVES, 4), np.float32)
    waves = np.cos(frequencies @ places + 2 * np.pi * rng.random((STREAK_WAVES, 1), np.float32))
    return (2 / STREAK_WAVES) ** 0.5 * waves.sum(0)[:, None]


def _eddies(canvas: Canvas, near: np.ndarray, length: float) -> np.ndarray:
    """Draw a velocity ``(3, m, T)``: three ever finer random fields, each with a time course of its own."""
    rng = canvas.rng
    fields = np.stack([canvas.field(max(1, length / (1 + number / 2)), 3)[:, near] for number in range(3)], -1)
    late = [canvas.pulse(canvas.systole + rng.uniform(0.05, 0.6), log_uniform(rng, 0.04, 0.2)) for _ in range(2)]
    return fields @ np.stack([rng.uniform(0.3, 1) * course for course in (canvas.waveform(), *late)])
