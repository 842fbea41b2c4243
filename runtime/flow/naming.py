"""Which stretches of the centre lines are the ascending and the descending aorta.

They are named only as a pair: two pulsing vessels of like size, the front one flowing to the head and the back one to
the feet. One vessel alone could be any artery, or a tube in a phantom.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from flowinfer.runtime.flow.centre_line import lengths_mm
from flowinfer.runtime.flow.lumen import Section

ASCENDING, DESCENDING = "ascending aorta", "descending aorta"
LEFT, POSTERIOR, SUPERIOR = range(3)

STEEP = 0.6
"""A limb runs to the head or the feet while its direction has this much of that axis, which is within 53 degrees."""
RIVAL_SHARE = 0.5
"""Vessels with this share of the largest flow compete for a name."""
FLOW_RATIOS = (0.7, 4.0)
"""The ascending aorta carries about 1.5 times the flow of the descending one, and more beside a coarctation."""
SPANS_IN_DIAMETERS = (1.0, 7.0)
"""The distance between the limbs, seen from the head, over the mean of their diameters."""
SMALLEST_FORWARD_SHARE = 0.4
"""So much of that distance lies in the direction from the back to the front."""
ASCENDING_LENGTH_IN_DIAMETERS = 2.5
"""Further than this before the arch, a centre line has entered the heart."""


@dataclass(frozen=True)
class Limb:
    """A part of a centre line that keeps to the head or to the feet."""

    line: int
    start: int
    sections: Sequence[Section]

    @property
    def centre_mm(self) -> np.ndarray:
        return np.median([section.centre_mm for section in self.sections], axis=0)

    @property
    def diameter_mm(self) -> float:
        return 2 * float(np.median([section.radius_mm for section in self.sections]))

    @property
    def flow_ml_s(self) -> float:
        return float(np.median([section.flow_ml_s for section in self.sections]))


@dataclass(frozen=True)
class Aorta:
    ascending: Limb
    descending: Limb
    is_sure: bool
    """False if another artery, such as the pulmonary trunk, could be the ascending aorta too."""


def find_aorta(lines: Sequence[Sequence[Section]], is_artery: Callable[[Limb], bool], up: int = 1) -> Aorta | None:
    """Return the aorta among ``lines``. With ``up = -1``, return the aorta that reversed velocities would show."""
    rising, falling = ([limb for limb in _limbs(lines, sense * up) if is_artery(limb)] for sense in (1, -1))
    if not falling:
        return None
    # The left pulmonary artery arches back and down as well, but it is shorter, carries less, and lies further forward.
    descending = max(falling, key=lambda limb: limb.flow_ml_s * len(limb.sections))
    partners = [limb for limb in rising if _is_pair(limb, descending)]
    if not partners or any(_lies_behind(limb, descending) for limb in falling):
        return None
    if joined := [limb for limb in partners if limb.line == descending.line]:
        nearest = min(joined, key=lambda limb: abs(limb.start - descending.start))
        return Aorta(_before_arch(nearest), descending, is_sure=True)
    most_ml_s = max(limb.flow_ml_s for limb in partners)
    rivals = [limb for limb in partners if limb.flow_ml_s >= RIVAL_SHARE * most_ml_s]
    # The pulmonary trunk lies to the left of the aorta, unless the great arteries are transposed.
    rightmost = min(rivals, key=lambda limb: limb.centre_mm[LEFT])
    return Aorta(_before_arch(rightmost), descending, is_sure=len(rivals) == 1)


def _lies_behind(other: Limb, limb: Limb) -> bool:
    """Say whether a sizeable artery lies further back than ``limb``, as none does behind the descending aorta."""
    is_behind = other.centre_mm[POSTERIOR] - limb.centre_mm[POSTERIOR] > limb.diameter_mm / 2
    return bool(is_behind and other.line != limb.line and other.flow_ml_s > RIVAL_SHARE / 2 * limb.flow_ml_s)


def _limbs(lines: Sequence[Sequence[Section]], sense: int) -> list[Limb]:
    """Return the runs of sections that flow to the head (``sense = 1``) or to the feet."""
    limbs = []
    for number, line in enumerate(lines):
        for is_steep, run in groupby(enumerate(line), lambda entry: sense * entry[1].normal[SUPERIOR] > STEEP):
            places, sections = zip(*run, strict=True)
            limb = Limb(number, places[0], sections)
            is_long = lengths_mm(sections)[-1] >= limb.diameter_mm / 3 or 2 * len(sections) > len(line)
            if is_steep and is_long:
                limbs.append(limb)
    return limbs


def _is_pair(ascending: Limb, descending: Limb) -> bool:
    apart_mm = descending.centre_mm - ascending.centre_mm
    span_mm = float(np.hypot(apart_mm[LEFT], apart_mm[POSTERIOR]))
    diameter_mm = (ascending.diameter_mm + descending.diameter_mm) / 2
    return bool(
        FLOW_RATIOS[0] <= ascending.flow_ml_s / descending.flow_ml_s <= FLOW_RATIOS[1]
        and SPANS_IN_DIAMETERS[0] <= span_mm / diameter_mm <= SPANS_IN_DIAMETERS[1]
        and apart_mm[POSTERIOR] >= SMALLEST_FORWARD_SHARE * span_mm
    )


def _before_arch(limb: Limb) -> Limb:
    along_mm = lengths_mm(limb.sections)
    first = int(np.searchsorted(along_mm, along_mm[-1] - ASCENDING_LENGTH_IN_DIAMETERS * limb.diameter_mm))
    return Limb(limb.line, limb.start + first, limb.sections[first:])
