"""Each readout's place on the grid of k-space. The header's sizes and centres are checked against the counters."""

from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.records import Remarks
from flowinfer.runtime.errors import FlowError

MIN_SHARE_INSIDE = 0.75
"""With fewer of the readouts inside the encoded matrix than this, the header does not describe the scan."""
SIEMENS_CENTRE_SLOTS = {1: 5, 2: 6}
"""By encoding step, the entry of ``idx.user`` in which siemens_to_ismrmrd puts the centre of k-space."""
STRONGEST_READOUTS = 9
"""The centre of k-space is the median place of this many of the strongest readouts, of which a few may be spikes."""
ECHO_DRIFT_LINES = 2
"""The strongest line may lie this far from the true centre."""
SPARE_LINES = 2
"""Sequences round their number of lines up, so this many may lie outside a matrix that is right."""


@dataclass(frozen=True)
class Places:
    kz: np.ndarray
    ky: np.ndarray
    is_inside: np.ndarray
    """Whether the readout lies in the encoded matrix. All three arrays are ``(n,)``."""
    remarks: Remarks


def places_in_kspace(header: Header, counters: np.ndarray, peaks: np.ndarray, *, is_mirrored: bool) -> Places:
    """Place the readouts with the ISMRMRD ``counters (n,)`` and the largest values ``peaks (n,)``."""
    indices, warnings, is_inside = [], [], np.ones(len(peaks), bool)
    for axis in (2, 1):
        size = header.spaces()[0].matrix[axis]
        step = counters[f"kspace_encode_step_{axis}"].astype(np.int64)
        offset = step - _centre(header, counters, peaks, axis)
        # Philips' converter rounds the centre of an even number of lines down, which would cost the last of them.
        if offset.max() == size - size // 2 and offset.min() > -(size // 2):
            offset -= 1
        fits = (offset >= -(size // 2)) & (offset < size - size // 2)
        is_planned = step <= (header.limit(f"kspace_encoding_step_{axis}", "maximum") or -1)
        if (lost := len(np.unique(step[is_planned & ~fits]))) > SPARE_LINES:
            warnings.append(
                f"{lost} lines within the header's encodingLimits lie outside its matrix of {size} along "
                f"{'xyz'[axis]}; check the matrix, the centre and the field of view, on which areas and volumes depend"
            )
        indices.append((size // 2 + (-offset if is_mirrored else offset)) % size)
        is_inside &= fits
    if is_inside.mean() < MIN_SHARE_INSIDE:
        raise FlowError("many readouts lie outside the header's encoded matrix; check its matrixSize and centre")
    outside = int(np.count_nonzero(~is_inside))
    notes = (f"{outside} readouts outside the encoded matrix were left out",) if outside else ()
    return Places(indices[0], indices[1], is_inside, Remarks(notes=notes, warnings=tuple(warnings)))


def _centre(header: Header, counters: np.ndarray, peaks: np.ndarray, axis: int) -> int:
    """Return the encoding step at the centre of k-space, along ky (``axis`` 1) or kz (2)."""
    stated = header.limit(f"kspace_encoding_step_{axis}", "center")
    centre = header.spaces()[0].matrix[axis] // 2 if stated is None else stated
    steps = counters[f"kspace_encode_step_{axis}"]
    strongest = int(np.median(steps[np.argsort(peaks)[-STRONGEST_READOUTS:]]))
    # The Siemens converter's header can be wrong; the scanner's own centre is then nearer to the strongest readouts.
    own = int(counters["user"][-1, SIEMENS_CENTRE_SLOTS[axis]])
    if header.is_siemens and own and abs(own - strongest) < abs(centre - strongest):
        return own
    # Philips' converter states the middle of the lines, which is not the centre with partial Fourier.
    if (header.is_philips or stated is None) and abs(centre - strongest) > ECHO_DRIFT_LINES:
        return strongest
    return centre
