"""The step from the grid that was solved on to the one that the header asks for."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowinfer.runtime.data.fourier import resize_centred, to_image, to_kspace
from flowinfer.runtime.data.series import UNKNOWN_PHASE_RAD, Images
from flowinfer.runtime.steps.base import Step
from flowinfer.runtime.system.machine import require_memory


class ResampleImages(Step):
    """Go from the encoded grid to reconSpace: interpolate to its voxel size, then cut off the oversampled margins."""

    takes = gives = Images
    activity = "velocity"

    def process(self, images: Images) -> Iterator[Images]:
        encoded, recon = self.context.header.spaces()
        # These three sizes are (Z, Y). The readout is on its final grid already.
        solved, final = images.values.shape[2:4], (recon.matrix[2], recon.matrix[1])
        padded = tuple(max(1, round(encoded.fov_mm[axis] / recon.voxel_mm[axis])) for axis in (2, 1))
        if solved[0] == final[0] == 1:  # A slice's thickness is not a field of view.
            padded = (1, padded[1])
        if solved == padded == final:
            yield images
            return
        shape = (*images.values.shape[:2], *final, images.values.shape[4])
        # The images are later joined by magnitude and velocity, which are as large again. The error is half as large.
        copies = 2 if images.phase_error_rad is None else 2.5
        require_memory(int(copies * images.values.itemsize * math.prod(shape)), "the header's reconSpace")
        values = np.empty(shape, np.complex64)
        gain = math.sqrt(math.prod(padded) / math.prod(solved))
        for frame in np.ndindex(shape[:2]):
            volume = images.values[frame]
            if padded != solved:
                volume = gain * to_image(resize_centred(to_kspace(volume, (0, 1)), padded, (0, 1)), (0, 1))
            values[frame] = resize_centred(volume, final, (0, 1))
        error_rad = images.phase_error_rad
        if error_rad is not None:
            z, y = map(_nearest_solved, solved, padded, final)
            error_rad = np.ascontiguousarray(error_rad[:, :, z[:, None], y])
            error_rad[values[1:] == 0] = UNKNOWN_PHASE_RAD  # These margins were not encoded.
        yield replace(images, values=values, phase_error_rad=error_rad)


def _nearest_solved(solved: int, padded: int, final: int) -> np.ndarray:
    """Return the nearest solved voxel for each final one along an axis. An error does not interpolate as images do."""
    from_centre = (np.arange(final) - final // 2) * solved / padded
    return (np.rint(from_centre).astype(int) + solved // 2) % solved
