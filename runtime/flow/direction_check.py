"""Blood is incompressible, so wrongly stated directions show as divergence. A reversal of all three does not."""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
import scipy.ndimage

from flowinfer.runtime.data.encoding import direction_vectors

FRAMES = 3
MIN_VOXELS = 150
MOVING_SHARE = 0.3
"""Of the highest speeds."""
CLEARLY_LOWER = 0.75
"""Of the stated directions' divergence."""


@dataclass(frozen=True)
class DirectionCheck:
    stated_per_s: float
    """The root mean square divergence in moving blood."""
    best_other_per_s: float
    best_other: str
    """The best of the other 46 orders and signs, written as for ``--directions``."""

    @property
    def is_suspect(self) -> bool:
        return self.best_other_per_s < CLEARLY_LOWER * self.stated_per_s


def check_directions(
    velocity: np.ndarray, signal: np.ndarray, affine: np.ndarray, directions: tuple[str, ...], axes: np.ndarray
) -> DirectionCheck | None:
    """For an LPS ``velocity (3, T, Z, Y, X)`` that was decoded with ``directions``. None if too little flows."""
    if len(velocity) != 3 or min(signal.shape) < 4 or not signal.any():
        return None
    energy = np.square(velocity[..., ::2, ::2, ::2] * signal[::2, ::2, ::2]).sum((0, 2, 3, 4))
    jacobians = [_jacobians(velocity[:, frame] * signal, affine) for frame in np.argsort(energy)[-FRAMES:]]
    if (jacobian := np.concatenate(jacobians, 2)).shape[2] < MIN_VOXELS:
        return None
    names = directions[:3]
    vectors = direction_vectors(names, axes)
    # Entry (j, k): how the component that encoding j measured changes along direction k.
    slopes = np.einsum("ja,abn,bk->jkn", vectors, jacobian, np.linalg.inv(vectors))
    scores = {}
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        if np.sum(signs) > 0:  # Of two that are each other's reversal, the nearer to the stated signs.
            named = (_signed(names[axis], sign) for axis, sign in zip(order, signs, strict=True))
            divergence = np.dot(signs, slopes[range(3), order])
            scores[",".join(named)] = float(np.sqrt(np.square(divergence).mean()))
    stated = scores.pop(",".join(names))
    best = min(scores, key=scores.__getitem__)
    return DirectionCheck(stated, scores[best], best)


def _signed(name: str, sign: int) -> str:
    return name if sign > 0 else f"-{name}".removeprefix("--")


def _jacobians(velocity: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """``(3, 3, n)``: dv_a / dx_b per second in moving blood, for one frame ``(3, Z, Y, X)`` in cm/s."""
    smooth = scipy.ndimage.gaussian_filter(velocity, 1, axes=(1, 2, 3), mode="nearest")
    speed = np.linalg.norm(smooth, axis=0)
    is_moving = np.zeros(speed.shape, bool)
    is_moving[1:-1, 1:-1, 1:-1] = speed[1:-1, 1:-1, 1:-1] > MOVING_SHARE * np.percentile(speed, 99.9)
    points = np.array(np.nonzero(scipy.ndimage.binary_opening(is_moving)))
    per_voxel = [
        (smooth[(slice(None), *(points + step[:, None]))] - smooth[(slice(None), *(points - step[:, None]))]) / 2
        for step in np.eye(3, dtype=int)[::-1]
    ]
    return 10 * np.einsum("ian,ib->abn", per_voxel, np.linalg.inv(affine[:3, :3]))
