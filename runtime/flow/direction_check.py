"""Blood is incompressible, so wrongly stated directions show as divergence. A reversal of all three does not."""

from itertools import permutations, product

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.corrections import DivergenceCheck
from flowinfer.runtime.data.encoding import PARALLEL, direction_vectors, first_of_each

FRAMES = 3
"""Only this many frames are tested, those with the strongest flow."""
MIN_VOXELS = 150
"""The divergence of fewer moving voxels than this is mostly noise."""
MIN_SIZE = 4
"""A thinner volume has too few voxels with a neighbour on each side."""
HIGHEST_PERCENTILE = 99.9
MOVING_SHARE = 0.3
"""A voxel counts as moving blood above this share of the highest speed."""
CLEARLY_LOWER = 0.75
"""The stated directions are suspect if others give less than this share of their divergence."""
MM_PER_CM = 10


def check_directions(
    velocity: np.ndarray, signal: np.ndarray, affine: np.ndarray, directions: tuple[str, ...], axes: np.ndarray
) -> DivergenceCheck | None:
    """Test an LPS ``velocity (3, T, Z, Y, X)`` that was decoded with ``directions``, of which some may repeat.

    Return None if there are not exactly three different directions, or too little flows.
    """
    vectors = direction_vectors(directions, axes)
    distinct = vectors[first_of_each(vectors)]
    if len(distinct) != 3 or min(signal.shape) < MIN_SIZE or not signal.any():
        return None
    # Every second voxel is enough to find the frames.
    energy = np.square(velocity[..., ::2, ::2, ::2] * signal[::2, ::2, ::2]).sum((0, 2, 3, 4))
    strongest = np.argsort(energy)[-FRAMES:]
    jacobian = np.concatenate([_jacobians(velocity[:, frame] * signal, affine) for frame in strongest], 2)
    if jacobian.shape[2] < MIN_VOXELS:
        return None

    # Entry (j, k) says how the component that direction j measured changes along direction k.
    slopes = np.einsum("ja,abn,bk->jkn", distinct, jacobian, np.linalg.inv(distinct))
    names = [name for name, is_first in zip(directions, first_of_each(vectors), strict=True) if is_first]
    cosines = vectors @ distinct.T
    members = [(int(row), int(np.sign(cosines[at, row]))) for at, row in np.argwhere(np.abs(cosines) > PARALLEL)]
    scores = {}
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        if sum(signs) > 0:  # Of two that are each other's reversal, this is the nearer to the stated signs.
            written = ",".join(_signed(names[order[row]], sign * signs[row]) for row, sign in members)
            divergence = np.dot(signs, slopes[range(3), order])
            scores[written] = float(np.sqrt(np.square(divergence).mean()))
    stated = scores.pop(next(iter(scores)))  # The first order and signs are the stated ones.
    best = min(scores, key=scores.__getitem__)
    return DivergenceCheck(
        stated_per_s=stated,
        best_other_per_s=scores[best],
        best_other=best,
        is_suspect=scores[best] < CLEARLY_LOWER * stated,
    )


def _signed(name: str, sign: int) -> str:
    return name if sign > 0 else f"-{name}".removeprefix("--")


def _jacobians(velocity: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return dv_a / dx_b per second ``(3, 3, n)`` in moving blood, for one frame ``(3, Z, Y, X)`` in cm/s."""
    smooth = scipy.ndimage.gaussian_filter(velocity, 1, axes=(1, 2, 3), mode="nearest")
    speed = np.linalg.norm(smooth, axis=0)
    inner = np.s_[1:-1, 1:-1, 1:-1]
    is_moving = np.zeros(speed.shape, bool)
    is_moving[inner] = speed[inner] > MOVING_SHARE * np.percentile(speed, HIGHEST_PERCENTILE)
    points = np.array(np.nonzero(scipy.ndimage.binary_opening(is_moving)))
    steps_xyz = np.eye(3, dtype=int)[::-1, :, None]
    per_voxel = [(smooth[:, *(points + step)] - smooth[:, *(points - step)]) / 2 for step in steps_xyz]
    return MM_PER_CM * np.einsum("ian,ib->abn", per_voxel, np.linalg.inv(affine[:3, :3]))
