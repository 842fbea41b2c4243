"""A result's voxels, rounded and packed for the page. ``viewer.html`` unpacks them.

A frame is a zlib stream of byte planes ``(Z, Y, X)``: the magnitude; the low bytes of each velocity component; their
high bytes; and each component's error, if the result has one.
"""

import base64
from typing import Any

import numpy as np
from isal import isal_zlib

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.report.drawing import as_bytes
from flowinfer.runtime.writers.report.findings import vencs_cm_s

MOST_PACKED_BYTES = 20_000_000
"""A larger result shows only every second or third voxel along its finest axes."""
GREY_LEVELS = 128
COARSEST_STEP = 0.02
"""Velocities are rounded to the largest power of ten, in cm/s, that is at most this share of the VENC."""
VELOCITY_OFFSET = 0x8080
"""With this added to the rounded velocity, all the usual values share one high byte, which packs to nothing."""
LARGEST_STEPS = 32000
ERROR_RATIO = 1.1
"""Errors are rounded to powers of this."""
ERROR_OFFSET = 128


def packed_voxels(result: Result, focus: np.ndarray, frame: int) -> dict[str, Any]:
    """Pack as many voxels as fit, among them the one at the index ``focus`` (z, y, x)."""
    shape, strides = np.array(result.mask.shape), np.ones(3, int)
    venc_cm_s = min(vencs_cm_s(result), default=1)
    decimals = max(0, -int(np.floor(np.log10(COARSEST_STEP * venc_cm_s))))
    white, frames = result.white_level(), len(result.times_ms)
    while True:
        starts = focus % strides
        kept = tuple(slice(start, None, stride) for start, stride in zip(starts, strides, strict=True))
        is_coarsest = (strides >= shape).all()
        # One frame foretells the size, so that a large result is not packed in vain.
        if is_coarsest or frames * len(_frame(result, frame, kept, white, decimals)) <= MOST_PACKED_BYTES:
            packed = [_frame(result, each, kept, white, decimals) for each in range(frames)]
            if is_coarsest or sum(map(len, packed)) <= MOST_PACKED_BYTES:
                break
        strides[np.where(strides < shape, strides * result.voxel_mm[::-1], np.inf).argmin()] += 1
    return {
        "frames": packed,
        "mask": _as_text(result.mask[kept].tobytes()),
        "shape": result.mask[kept].shape,
        "starts": starts.tolist(),
        "strides": strides.tolist(),
        "white": GREY_LEVELS - 1,
        "decimals": decimals,
        "velocityOffset": VELOCITY_OFFSET,
        "error": None if result.velocity_error_cm_s is None else {"ratio": ERROR_RATIO, "offset": ERROR_OFFSET},
    }


def _frame(result: Result, frame: int, kept: tuple[slice, ...], white: float, decimals: int) -> str:
    z, y, x = kept
    has_signal = result.mask[z, y, x]
    grey = as_bytes(result.magnitude[frame, z, y, x] / white) // (256 // GREY_LEVELS)
    steps = np.rint(result.velocity[:, frame, z, y, x] * (has_signal * np.float32(10**decimals)))
    codes = (np.nan_to_num(steps).clip(-LARGEST_STEPS, LARGEST_STEPS) + VELOCITY_OFFSET).astype(np.uint16)
    planes = [grey, codes.astype(np.uint8), (codes >> 8).astype(np.uint8)]
    if result.velocity_error_cm_s is not None:
        errors_cm_s = np.maximum(result.velocity_error_cm_s[:, frame, z, y, x], np.finfo(np.float32).tiny)
        powers = np.rint(np.log(errors_cm_s) / np.float32(np.log(ERROR_RATIO)))
        # An error that is not known counts as the largest.
        planes.append(np.fmin(powers + ERROR_OFFSET, 255).clip(0).astype(np.uint8) * has_signal)
    return _as_text(b"".join(plane.tobytes() for plane in planes))


def _as_text(data: bytes) -> str:
    return base64.b64encode(isal_zlib.compress(data, 1)).decode()
