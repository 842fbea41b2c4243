"""Rid a series of its faulty readouts. One that has a single spike loses only that sample.

The rest of it is worth keeping, as it may be the only centre of k-space that its frame has.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from flowinfer.runtime.data.records import Remarks, Topic
from flowinfer.runtime.sorting.held import HeldReadouts
from flowinfer.runtime.sorting.outliers import OUTLIER_RATIO, find_outliers
from flowinfer.runtime.sorting.sorted_series import SortedSeries

SEARCH_STEPS = 8
"""A spike is looked for at this many places per sample, as it lies between them where the readout was oversampled."""
MAX_ROUNDS = 3
"""Faults may hide smaller ones, which show once they are gone."""
MAX_REPAIRS = 300
"""Each round repairs at most this many readouts, which bounds its time, and leaves the other faulty ones out."""
MANY_FAULTS_SHARE, MANY_FAULTS_COUNT = 0.01, 5
"""Above both this share and this count of faulty readouts, some have probably gone unseen."""


@dataclass(frozen=True)
class Faults:
    """The numbers of readouts, by what happened to them."""

    repaired: int
    left_out: int

    def remarks(self, readouts: int) -> Remarks:
        lines = []
        if self.repaired:
            lines.append(f"a spike was taken out of {self.repaired} readout(s)")
        if self.left_out:
            lines.append(f"{self.left_out} faulty readout(s) were left out")
        if self.repaired + self.left_out <= max(MANY_FAULTS_COUNT, MANY_FAULTS_SHARE * readouts):
            return Remarks(notes=tuple(lines))
        warning = f"{self.repaired + self.left_out} readouts were faulty, so more may be; have the scanner checked"
        return Remarks(notes=tuple(lines)) + Remarks.warning(warning, topic=Topic.READOUTS)


def without_faults(held: HeldReadouts, series: SortedSeries) -> tuple[SortedSeries, Faults]:
    """Take spikes out of the ``held`` readouts, and return the series without those that are faulty all the same."""
    whole, repaired = series, set()
    for number in range(MAX_ROUNDS):
        if not (is_faulty := find_outliers(held, series)).any():
            break
        keep = ~is_faulty
        # A repair counts only if a later round can check it. The lines that matter most come first.
        places = np.flatnonzero(is_faulty) if number < MAX_ROUNDS - 1 else np.zeros(0, int)
        for place in places[np.argsort(series.lines_from_centre[places])][:MAX_REPAIRS]:
            row = int(series.rows[place])
            if row in repaired:
                continue
            rows = series.rows[[place]]
            if (values := _without_spike(held.take(rows)[0], _expected(held, series, place, ~is_faulty))) is not None:
                held.put(rows, values[None])
                repaired.add(row)
                keep[place] = True
        series = series.where(keep)
    return series, Faults(int(np.isin(list(repaired), series.rows).sum()), len(whole.rows) - len(series.rows))


def _expected(held: HeldReadouts, series: SortedSeries, place: int, is_sound: np.ndarray) -> np.ndarray | float:
    """Return the mean ``(C, X)`` of the two nearest sound readouts of the same line and encoding, or else 0."""
    encoding, frame, _, _ = series.coordinates
    repeats = np.flatnonzero(is_sound & (series.line == series.line[place]) & (encoding == encoding[place]))
    nearest = repeats[np.argsort(np.abs(frame[repeats] - frame[place]), kind="stable")[:2]]
    return held.take(np.sort(series.rows[nearest])).mean(0) if len(nearest) else 0.0


def _without_spike(values: np.ndarray, expected: np.ndarray | float) -> np.ndarray | None:
    """Return a readout ``(C, X)`` less the wave that one sample makes in image space, if that explains its fault."""
    fault = values.astype(np.complex128) - expected
    size = fault.shape[1]

    def wave(frequency: float) -> np.ndarray:
        return np.exp(2j * np.pi * frequency * np.arange(size) / size)

    coarse = np.linalg.norm(scipy.fft.fft(fault, SEARCH_STEPS * size), axis=0).argmax() / SEARCH_STEPS
    step = scipy.optimize.minimize_scalar(
        lambda step: -np.linalg.norm(fault @ wave(coarse + step).conj()),
        bounds=(-1 / SEARCH_STEPS, 1 / SEARCH_STEPS),
        options={"xatol": 1e-7},
    ).x
    sums = fault @ wave(coarse + step).conj()
    spike = np.outer(sums / size, wave(coarse + step))
    if np.abs(sums).max() < OUTLIER_RATIO * np.abs(scipy.fft.fft(fault - spike)).max():
        return None
    return (values - spike).astype(np.complex64)
