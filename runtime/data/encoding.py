"""How a scan encodes velocity: one matrix for every scheme.

The balanced scheme is that of Pelc et al., JMRI 1991, and the five-point one that of Johnson and Markl, MRM 2010.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flowinfer.runtime.data.axes import IMAGE_AXES, PATIENT_AXES
from flowinfer.runtime.errors import FlowError

BALANCED_ROWS = np.array([[-1, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])
SCHEME_ROWS = {"balanced": BALANCED_ROWS, "five-point": np.vstack([np.zeros(3), BALANCED_ROWS])}
PARALLEL = 0.9999
"""Two directions count as the same above this cosine, which is within 0.8 degrees."""
MIN_SINGULAR_VALUE = 0.2
"""Directions that come closer to lying in one plane than this would amplify the noise more than fivefold."""
MIN_VENC_RATIO = 1.01
"""Two VENCs along one direction make a dual-VENC pair if they differ by more than this factor."""


def flow_products(images: np.ndarray) -> np.ndarray:
    """Return each encoding of ``images (V, ...)`` after the first, times the conjugate of the first."""
    return images[1:] * images[:1].conj()


def flow_phase(images: np.ndarray) -> np.ndarray:
    """Return each encoding's phase against the first, in radians: ``(V, ...)`` gives ``(V - 1, ...)``."""
    return np.angle(flow_products(images))


@dataclass(frozen=True)
class VelocityEncoding:
    directions: tuple[str, ...] = ()
    venc_cm_s: tuple[float, ...] = ()
    """There is one VENC for each direction."""
    rad_per_cm_s: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """``(V - 1, 3)``: this times an LPS velocity is the phase of each encoding against the first."""
    problem: str = ""
    """This says why the encoding is not known, and what to state. Such a scan can be read, but gives no velocity."""

    @classmethod
    def of(
        cls,
        directions: tuple[str, ...],
        venc_cm_s: tuple[float, ...],
        axes: np.ndarray | None,
        rows: np.ndarray | None = None,
    ) -> "VelocityEncoding":
        """Build the encoding in which encoding k has the phase ``pi sum_j rows[k, j] v_j / venc_j``.

        Without ``rows``, that is a reference and one encoding for each direction.
        """
        vectors = direction_vectors(directions, axes)
        distinct = vectors[first_of_each(vectors)]
        # Directions may repeat, as with dual VENC. Three of which two are the same are a slip.
        has_slip = len(vectors) == 3 and len(distinct) == 2
        if has_slip or np.linalg.svd(distinct)[1].min(initial=1) < MIN_SINGULAR_VALUE:
            raise FlowError(f"the directions {','.join(directions)} lie in one plane; correct them with --directions")
        sensitivity = np.pi * vectors / np.reshape(venc_cm_s, (-1, 1))
        return cls(directions, venc_cm_s, sensitivity if rows is None else (rows[1:] - rows[0]) @ sensitivity)

    @property
    def components(self) -> np.ndarray:
        """``(D, 3)``, the LPS unit vectors that velocity is given along: L, P and S, or else those measured."""
        rows = self.rad_per_cm_s[first_of_each(self.rad_per_cm_s)]
        return np.eye(3) if len(rows) >= 3 else rows / np.linalg.norm(rows, axis=1, keepdims=True)

    @property
    def cm_s_per_rad(self) -> np.ndarray:
        """``(D, V - 1)``, from phases to components by least squares."""
        return self.components @ np.linalg.pinv(self.rad_per_cm_s, rcond=1e-4)

    @property
    def range_cm_s(self) -> np.ndarray:
        """``(D,)``, the largest value that phases without wraps give each component."""
        return np.pi * np.abs(self.cm_s_per_rad).sum(1)

    def coarser_rows(self) -> dict[int, tuple[int, float]]:
        """For dual VENC, map each row that has a less sensitive one along its direction to that and their ratio."""
        rows, found = self.rad_per_cm_s, {}
        for number, row in enumerate(rows):
            for other in np.argsort(-np.linalg.norm(rows, axis=1)).tolist():
                ratio = float(row @ rows[other] / (rows[other] @ rows[other]))
                if abs(_cosines(rows)[number, other]) > PARALLEL and abs(ratio) > MIN_VENC_RATIO:
                    found[number] = other, ratio
        return found


def _cosines(rows: np.ndarray) -> np.ndarray:
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return units @ units.T


def first_of_each(rows: np.ndarray) -> np.ndarray:
    """Return which of ``rows (n, 3)`` are not parallel to an earlier one."""
    return ~np.tril(np.abs(_cosines(rows)) > PARALLEL, -1).any(1)


def direction_vectors(names: Sequence[str], axes: np.ndarray | None) -> np.ndarray:
    """Return LPS unit vectors ``(n, 3)``, for images with the read, phase and slice ``axes (3, 3)``.

    Images without an orientation are placed along L, P and S, so those stand in for their axes.
    """
    known = dict(zip(PATIENT_AXES, np.eye(3), strict=True))
    known |= dict(zip(IMAGE_AXES, np.eye(3) if axes is None else axes, strict=True))
    return np.reshape([-known[name[1:]] if name.startswith("-") else known[name] for name in names], (-1, 3))
