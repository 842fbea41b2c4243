"""A free-running scan of Gaussian blobs that breathe. Its k-space is analytic, so the still scan is exact truth."""

from dataclasses import replace

import ismrmrd
import numpy as np

from flowinfer.runtime import Geometry
from flowinfer.runtime.data.readouts import RawScan, Readouts, flag_mask
from flowinfer.runtime.readers.arrays import cartesian_header, cartesian_readouts
from flowinfer.train.simulation.coils import complex_noise

SHAPE = np.array([8, 20, 32])
FRAMES, COILS, BLOBS = 5, 6, 40
READOUT_TICKS, BEAT_TICKS, READOUTS = 6, 343, 2400
TIMES_S = 2.5e-3 * READOUT_TICKS * np.arange(READOUTS)
SAGITTAL = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
"""The readout runs towards the head."""


def resting(times_s):
    """Breaths of 4.3 s, with a rest at the end of expiration."""
    return np.sin(np.pi * times_s / 4.3) ** 4


def restless(times_s):
    """Breaths whose shape does not tell expiration from inspiration."""
    return np.sin(np.pi * times_s / 4) ** 2


def free_running(shift=(0, 0, -2.5), depth=resting, centre_every=8, noise=0.3, axes=SAGITTAL):
    """``shift`` is in voxels along z, y and x at full depth, for the blobs that move most. One of them pulses."""
    rng = np.random.default_rng(1)
    centres = rng.uniform(-0.3, 0.3, (BLOBS, 3)) * SHAPE
    centres[0] = (0, -2, 1)
    coils = np.exp(2j * np.pi * np.arange(COILS) / COILS)[:, None]
    distance = np.abs(centres[:, 0] / SHAPE[0] + 1j * centres[:, 1] / SHAPE[1] - 0.5 * coils)
    gains = np.exp(-4 * distance**2 + 2j * distance) * np.r_[3, rng.uniform(0.3, 1, BLOBS - 1)]
    mobility = 0.75 - 0.8 * centres[:, 1] / SHAPE[1]

    count = READOUTS // 2
    offsets = np.clip(np.rint(rng.normal(0, 0.22, (count, 2)) * SHAPE[:2]), -SHAPE[:2] // 2, SHAPE[:2] // 2 - 1)
    if centre_every:
        offsets[::centre_every] = 0
    else:
        offsets[(np.abs(offsets) <= 1).all(1) & (rng.random(count) < 0.9)] += 2
    offsets, encoding, clock = offsets.repeat(2, 0), np.arange(READOUTS) % 2, READOUT_TICKS * np.arange(READOUTS)
    since = clock % BEAT_TICKS
    places = centres + depth(TIMES_S)[:, None, None] * mobility[:, None] * shift
    k_zy, k_x = 2 * np.pi * offsets / SHAPE[:2], 2 * np.pi * (np.arange(SHAPE[2]) / SHAPE[2] - 0.5)
    blobs = np.exp(-1j * (places[..., :2] * k_zy[:, None]).sum(2) - 0.4 * np.square(k_zy).sum(1)[:, None])
    blobs[:, 0] *= np.exp(2j * encoding * np.exp(-(((since / BEAT_TICKS - 0.3) / 0.12) ** 2)))
    along_x = np.exp(-1j * places[..., 2:].astype(np.float32) * k_x.astype(np.float32)) * np.exp(-0.6 * k_x**2)
    data = (gains * blobs[:, None]) @ along_x + noise * 0.1 * complex_noise((READOUTS, COILS, SHAPE[2]), rng)

    geometry = Geometry((3.0, 3.0, 3.0), axes)
    kz, ky = (offsets + SHAPE[:2] // 2).astype(int).T
    readouts = cartesian_readouts(data, (encoding, 0 * encoding, kz, ky), geometry, 0)
    readouts.head["acquisition_time_stamp"], readouts.head["physiology_time_stamp"][:, 0] = 10**6 + clock, since
    parameters = {"VENC_0": 100.0, "VelocityDirections": "slice"}
    return RawScan(cartesian_header((2, FRAMES, *SHAPE.tolist()), geometry, parameters), [readouts])


def with_navigators(scan, depth=resting, every_s=0.86):
    """One line through a moving edge, as of the diaphragm, with other sizes than the image data."""
    times_s = np.arange(0, TIMES_S[-1], every_s)
    edge = 1 / (1 + np.exp((np.arange(64) - 32 + 6 * depth(times_s)[:, None]) / 2))
    lines = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(edge, 1), norm="ortho"), 1)[:, None] * [[1], [0.5j]]
    navigators = Readouts.of(lines + 0.02 * complex_noise(lines.shape, np.random.default_rng(0)))
    navigators.head["flags"] = flag_mask(ismrmrd.ACQ_IS_NAVIGATION_DATA)
    navigators.head["acquisition_time_stamp"] = 10**6 + np.rint(times_s / 2.5e-3)
    return replace(scan, blocks=[navigators, *scan.blocks])
