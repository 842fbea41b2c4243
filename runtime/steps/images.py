"""Steps from solved images to the result."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.fourier import resize_centred, to_image, to_kspace
from flowinfer.runtime.limits import checked_spaces
from flowinfer.runtime.machine import require_memory
from flowinfer.runtime.result import Result
from flowinfer.runtime.steps.base import Images, Step


class ResampleImages(Step):
    """Go from the encoded grid to reconSpace: interpolate to its voxel size, then cut off the oversampled margins."""

    takes = gives = Images
    activity = "velocity"

    def process(self, images: Images) -> Iterator[Images]:
        encoded, recon = checked_spaces(self.context.header)
        solved, final = images.values.shape[2:4], recon.matrix[:0:-1]
        padded = tuple(max(1, round(encoded.fov_mm[axis] / recon.voxel_mm[axis])) for axis in (2, 1))
        if solved[0] == final[0] == 1:  # A slice's thickness is not a field of view.
            padded = (1, padded[1])
        if solved == padded == final:
            yield images
            return
        shape = (*images.values.shape[:2], *final, images.values.shape[4])
        require_memory(16 * math.prod(shape), "the header's reconSpace")
        values = np.empty(shape, np.complex64)
        gain = math.sqrt(math.prod(padded) / math.prod(solved))
        for frame in np.ndindex(shape[:2]):
            volume = images.values[frame]
            if padded != solved:
                volume = gain * to_image(resize_centred(to_kspace(volume, (0, 1)), padded, (0, 1)), (0, 1))
            values[frame] = resize_centred(volume, final, (0, 1))
        yield replace(images, values=values)


class DecodeVelocity(Step):
    """Magnitude, and velocity in patient axes."""

    takes, gives = Images, Result
    activity = "velocity"

    def process(self, images: Images) -> Iterator[Result]:
        context, acquired, values = self.context, images.acquired, images.values
        axes = acquired.geometry.axes if acquired.has_orientation else None
        velocity, directions, range_cm_s = acquired.encoding.decode(values, axes)
        magnitude = np.empty(values.shape[1:], np.float32)
        for frame in range(len(magnitude)):
            magnitude[frame] = np.sqrt(np.square(np.abs(values[:, frame])).mean(0))
        if not float(magnitude.max()) * len(values) * images.scale < np.finfo(np.float32).max.item():
            raise FlowError("the images are too large for single precision; scale the raw data down")
        values *= images.scale
        magnitude *= images.scale

        settings = context.settings.as_record()
        if acquired.encoding.directions:
            settings |= {"venc": list(acquired.encoding.venc_cm_s), "directions": list(acquired.encoding.directions)}
        attributes = context.attributes | {
            "flowinfer_version": version("flowinfer"),
            "settings": settings,
            "corrections": [],
            "notes": context.notes,
            "warnings": context.warnings,
        }
        yield Result(
            images=values,
            magnitude=magnitude,
            velocity=velocity,
            directions=directions,
            velocity_range_cm_s=range_cm_s,
            affine=acquired.geometry.affine(magnitude.shape[1:]),
            times_ms=acquired.times_ms,
            attributes=attributes,
            frame_heads=acquired.frame_heads,
        )
