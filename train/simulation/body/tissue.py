"""Everything in a random body that is not flowing blood."""

import numpy as np

from flowinfer.train.simulation.body.canvas import FINE, Canvas, log_uniform


def still_tissue(canvas: Canvas, *, is_filled: bool) -> np.ndarray:
    """Draw complex ``(n,)``: a body with a fatty rim, organs, lungs, texture and steps in phase.

    A body that ``is_filled`` reaches the edges of the canvas along Y, as one that is to fold over must.
    """
    rng, longest = canvas.rng, float(canvas.plane_extent.max())
    tissue = np.full(canvas.points.shape[1], rng.uniform(0.3, 0.9), np.complex64)

    def paint(inside: np.ndarray, level: float) -> None:
        # Fat has a phase of its own at most echo times.
        tissue[inside] = level * np.exp(1j * rng.normal(0, 0.15 if rng.random() < 0.8 else 1.5))

    for _ in range(rng.integers(1, 5)):  # Organs, and sheets such as fascia.
        field = canvas.field(log_uniform(rng, 2.5, 0.4 * longest + 3))[0]
        paint(field > rng.uniform(0, 1.3) if rng.random() < 0.7 else np.abs(field) < 0.2, rng.uniform(0.2, 1.3))
    if rng.random() < 0.65:  # Lung, with specks of small vessels.
        lung = canvas.field(log_uniform(rng, 5, 0.6 * longest + 6))[0] > rng.uniform(-0.4, 1)
        paint(lung & (canvas.field(1.2)[0] < rng.uniform(1.5, 4)), rng.uniform(0, 0.15))
    for _ in range(rng.integers(1, 5 + int(canvas.plane_extent.prod()) // 300)):
        radii = log_uniform(rng, 1, 0.2 * longest + 1) * np.exp(rng.normal(0, 0.5, 3))
        level = rng.uniform(0, 0.12) if rng.random() < 0.25 else rng.uniform(0.2, 1.2)
        paint(np.square(canvas.ellipsoid(canvas.place(), radii)).sum(0) < 1, level)

    outline = _outline(canvas, is_filled)
    if rng.random() < 0.75:
        tissue[outline > rng.uniform(0.75, 0.95)] = log_uniform(rng, 0.6, 2.5) * np.exp(1j * rng.normal(0, 0.7))
    tissue[outline > 1] = 0
    texture = rng.uniform(0, 0.2) * canvas.field(rng.uniform(1, 3))[0] + rng.uniform(0, 0.2) * canvas.field(6)[0]
    return tissue * np.exp(texture)


def _outline(canvas: Canvas, is_filled: bool) -> np.ndarray:
    """Draw ``(n,)``, which is 1 on the skin and less inside."""
    rng, squares = canvas.rng, np.zeros(canvas.points.shape[1], np.float32)
    for axis in canvas.plane_axes:
        # The body often runs past the edges of the excited slab, and seldom past those along Y.
        runs_past = rng.random() < (0.15 if axis == 1 else 0.7)
        radius = rng.uniform(0.6, 2) if runs_past else rng.uniform(0.45 if is_filled else 0.33, 0.52)
        squares += np.square((canvas.points[axis] / float(canvas.extent[axis]) - rng.normal(0.5, 0.02)) / radius)
    return np.sqrt(squares) + 0.04 * canvas.field(10)[0]


def beating(tissue: np.ndarray, canvas: Canvas) -> np.ndarray:
    """Return ``(n, T)``, in which one region of ``tissue (n,)`` moves to and fro with the heartbeat."""
    rng, frames = canvas.rng, np.repeat(tissue[:, None], len(canvas.time), 1)
    if rng.random() < 0.3:
        return frames
    radii = np.full(3, rng.uniform(3, 0.25 * canvas.plane_extent.max() + 3))
    reach = np.exp(-np.square(np.square(canvas.ellipsoid(canvas.place(0.2), radii)).sum(0)))
    near = np.flatnonzero(reach > 0.02)
    course = canvas.pulse(canvas.systole + rng.uniform(0, 0.2), rng.uniform(0.08, 0.2))
    shift = FINE * log_uniform(rng, 0.2, 2.5) * reach[near, None] * course
    # Along one axis, by linear interpolation between fine points.
    axis, sign = rng.choice([*canvas.plane_axes, *canvas.plane_axes, 2]), rng.choice([-1, 1])
    stride, size = int(np.prod(canvas.fine_shape[axis + 1 :])), canvas.fine_shape[axis]
    own, whole = (near // stride % size)[:, None], shift.astype(np.int64)
    nearer, farther = (
        tissue[near[:, None] + stride * (np.clip(own + sign * steps, 0, size - 1) - own)]
        for steps in (whole, whole + 1)
    )
    frames[near] = nearer + (shift - np.floor(shift)) * (farther - nearer)
    return frames
