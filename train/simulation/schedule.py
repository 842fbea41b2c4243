"""Which readouts a simulated scan takes, and what the heart and the breathing do meanwhile."""

import math
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Protocol
from flowinfer.train.simulation.waveform import HEARTBEAT_MS

READOUT_MS = 5.0
SHORTEST_SCAN_MS = 20_000
"""A small free-running scan reads more slowly, so that it still spans five breaths."""
CENTRE_INTERVAL_MS = 330
ARM_POINTS = (4, 16)
"""An arm starts at the centre of k-space about once in that interval, and has between these numbers of points."""
GOLDEN_ANGLE_RAD = np.pi * (3 - 5**0.5)
DENSITY_POWER = 1.3
"""A point's radius is this power of its place on the arm, which gathers the points near the centre."""
HEARTBEAT_VARIATION = 0.04
BREATH_MS = 4100
"""This is no multiple of the heartbeat, so every frame sees every depth."""
BREATH_LEVELS = 8
"""The phantom is drawn at this many depths."""


@dataclass(frozen=True)
class Schedule:
    coordinates: np.ndarray
    """``(4, n)``, the encoding, frame, kz and ky of each readout, in the order of acquisition."""
    depth_mm: np.ndarray
    """``(n,)``, how far the diaphragm is from the end of expiration."""
    stamps: np.ndarray | None = None
    """``(2, n)``, the ticks since the start and since the trigger, if only these give the frames."""


def frame_times_ms(protocol: Protocol) -> np.ndarray:
    """Return the time ``(T,)`` that each frame shows. A bin of a free-running scan shows its middle."""
    return (np.arange(protocol.frames) + (0.5 if protocol.is_free_running else 0)) * HEARTBEAT_MS / protocol.frames


def schedule_of(protocol: Protocol, rng: np.random.Generator) -> Schedule:
    if protocol.is_free_running:
        return _free_running(protocol, rng)
    mask = sampling_mask(protocol.pattern, protocol.sampling_shape, protocol.rate, rng)
    frame, encoding, kz, ky = np.nonzero(mask.swapaxes(0, 1))
    return Schedule(np.stack([encoding, frame, kz, ky]), np.zeros(len(ky)))


def _free_running(protocol: Protocol, rng: np.random.Generator) -> Schedule:
    """Read Cartesian spirals regardless of the heartbeat, each point with all its encodings in turn."""
    encodings, frames, partitions, lines = protocol.sampling_shape
    points = round(frames * partitions * lines / protocol.rate)
    readout_ticks = math.ceil(max(READOUT_MS, SHORTEST_SCAN_MS / (points * encodings)) / TICK_MS)
    arm_points = int(np.clip(CENTRE_INTERVAL_MS / (encodings * readout_ticks * TICK_MS), *ARM_POINTS))
    kz, ky = np.repeat(_spiral_points(points, arm_points, partitions, lines, rng), encodings, axis=1)
    ticks = readout_ticks * np.arange(len(ky))

    beats = 2 + int(ticks[-1] * TICK_MS / (HEARTBEAT_MS * (1 - HEARTBEAT_VARIATION)))
    lengths = np.rint(HEARTBEAT_MS / TICK_MS * (1 + HEARTBEAT_VARIATION * rng.uniform(-1, 1, beats))).astype(int)
    triggers = np.cumsum(lengths) - lengths
    beat = np.searchsorted(triggers, ticks, side="right") - 1
    since_trigger = ticks - triggers[beat]
    frame = since_trigger * frames // lengths[beat]

    # The fourth power rests longest at the end of expiration (Lujan et al., Med Phys 1999).
    depth = np.sin(np.pi * ticks * TICK_MS / BREATH_MS) ** 4
    depth_mm = protocol.breathing_mm * np.rint(depth * (BREATH_LEVELS - 1)) / (BREATH_LEVELS - 1)
    coordinates = np.stack([np.arange(len(ky)) % encodings, frame, kz, ky])
    return Schedule(coordinates, depth_mm, np.stack([ticks, since_trigger]))


def _spiral_points(count: int, arm_points: int, partitions: int, lines: int, rng: np.random.Generator) -> np.ndarray:
    """Return kz and ky ``(2, count)`` along arms that start at the centre and lie a golden angle apart."""
    arm, step = np.divmod(np.arange(count), arm_points)
    radius = (np.maximum(step - rng.random(count), 0) / (arm_points - 1)) ** DENSITY_POWER
    angle = GOLDEN_ANGLE_RAD * arm + np.pi * radius
    # A slice has only lines, so there an arm runs to one side or the other.
    directions = np.sin(angle), np.cos(angle) if partitions > 1 else np.sign(np.cos(angle))
    places = [
        np.clip(size // 2 + np.rint(radius * direction * size / 2), 0, size - 1)
        for direction, size in zip(directions, (partitions, lines), strict=True)
    ]
    return np.array(places, int)
