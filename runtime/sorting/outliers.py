"""Find readouts that hold a spike, a burst of noise or something else that the patient cannot have sent.

Each is judged in k-space, against readouts that ought to be like it. Whatever is real is shared with some of them: an
edge with the next lines, a jet with the rest of its frame, and the centre of k-space with other frames.
"""

from collections.abc import Sequence

import numpy as np
import scipy.fft
import scipy.ndimage

from flowinfer.runtime.sorting.held import HeldReadouts
from flowinfer.runtime.sorting.sorted_series import SortedSeries
from flowinfer.runtime.system.machine import core_count

OUTLIER_RATIO = 4.0
"""A faulty sample has this many times the amplitude of everything that it is compared with."""
NEGLIGIBLE_SHARE = 1e-3
"""A fault below this share of the peak of k-space does no harm."""
RARE_SHARE, RARE_COUNT = 0.02, 6
"""Faults are in under this share of the readouts, or in fewer than this count."""
NOISE_CREST = 1.5
"""The largest of a few samples of noise has about this many times its median amplitude."""
ECHO_CREST = 2.5
"""A readout with a sample this far above its median holds more than noise."""
MIN_REPEATS = 5
"""With fewer readouts of a line, a single systolic one would pass for a fault."""
CONSERVED_SHARE = 0.02
"""Readouts are sound if their image's energy is usual to within this share of their own."""
FILLED_SHARE = 0.2
"""The lower quartile of one coil's noise is 0.35 of its 90th percentile, and that of several coils' is more."""
NOISY_PERCENTILE = 90
PEAK_LINES = 2
"""The peak of k-space lies this close to its stated centre."""
STRONG_LINES = 4
"""This close to the centre, the signal may be strong enough to hide a spike."""
LARGEST_VALUE = 1e30
"""Samples are clipped here, in units of the usual readout's peak, so that their transform cannot overflow."""
PIECE_READOUTS = 1024
"""The work is done in pieces of this many readouts, which bounds its memory."""


def find_outliers(held: HeldReadouts, series: SortedSeries) -> np.ndarray:
    """Return which readouts ``(n,)`` of a series are faulty."""
    if len(series.rows) <= 2 * RARE_COUNT:
        return np.zeros(len(series.rows), bool)
    unit = float(np.median(held.peaks[series.rows]))
    amplitudes = np.concatenate([np.abs(_spectra(data, unit)).max(1) for data in held.pieces(series.rows)])
    if (is_noisy := _is_noisy(amplitudes, series)).any():
        is_noisy[is_noisy] = np.concatenate([_fills_the_view(data) for data in held.pieces(series.rows[is_noisy])])
    is_faulty = _exceeds_neighbours(amplitudes, series) | is_noisy
    if len((strong := series.where(is_strong := series.lines_from_centre <= STRONG_LINES)).rows) > 2 * RARE_COUNT:
        spectra = np.concatenate([_spectra(data, unit) for data in held.pieces(strong.rows)])
        is_faulty[is_strong] |= _differs_from_repeats(spectra, strong.coordinates, _negligible(amplitudes))
    return is_faulty & ~_only_moves_energy(held, series, is_faulty, unit) if is_faulty.any() else is_faulty


def _only_moves_energy(held: HeldReadouts, series: SortedSeries, is_suspect: np.ndarray, unit: float) -> np.ndarray:
    """Find the readouts of images whose energy is the usual one, for all that their suspect readouts hold.

    Flow turns phases, which moves energy within k-space, most plainly in a uniform phantom. A fault adds to it.
    """
    energies = np.concatenate(
        [np.square(np.abs(_spectra(data, unit)), dtype=np.float64).sum((1, 2)) for data in held.pieces(series.rows)]
    )
    encoding, frame, _, _ = series.coordinates
    image = np.unique(encoding * (frame.max() + 1) + frame, return_inverse=True)[1]
    whole, suspect = np.bincount(image, energies), np.bincount(image, energies * is_suspect)
    # An image cannot vouch for itself.
    usual = np.median(whole[suspect == 0]) if (suspect == 0).any() else whole.min() if len(whole) > 1 else 0
    return (np.abs(whole - usual) < CONSERVED_SHARE * suspect)[image]


def _negligible(amplitudes: np.ndarray) -> float:
    return NEGLIGIBLE_SHARE * float(np.sort(amplitudes.max(1))[-RARE_COUNT])


def _spectra(data: np.ndarray, unit: float) -> np.ndarray:
    """Return ``data (n, C, X)`` over ``unit``, with the readout back in k-space and its centre at index 0."""
    with np.errstate(over="ignore"):
        parts = data.view(np.float32) / np.float32(unit)
    parts.clip(-LARGEST_VALUE, LARGEST_VALUE, out=parts)
    return scipy.fft.fft(parts.view(np.complex64), overwrite_x=True, workers=core_count())


def _neighbours(keys: Sequence[np.ndarray], steps: Sequence[int]) -> np.ndarray:
    """Return the rows ``(len(steps), n)`` that lie ``steps`` away when sorted by ``keys``, of which the first leads."""
    order = np.lexsort(tuple(keys[::-1]))
    return order.take(np.argsort(order) + np.array(steps)[:, None], mode="wrap")


def _pieces(count: int) -> list[slice]:
    return [slice(start, start + PIECE_READOUTS) for start in range(0, count, PIECE_READOUTS)]


def _exceeds_neighbours(amplitudes: np.ndarray, series: SortedSeries) -> np.ndarray:
    """Find samples far above those of the nearest readouts in time, in encoding, along ky and along kz."""
    encoding, frame, kz, ky = series.coordinates
    pooled = np.concatenate(
        [
            _neighbours((kz, ky, frame, encoding), (-1, 1)),
            _neighbours((encoding, kz, ky, frame), (-2, -1, 1, 2)),
            _neighbours((encoding, ky, kz, frame), (-1, 1)),
        ]
    )
    in_image, distance = _neighbours((encoding, frame, kz, ky), (-1, 1)), series.lines_from_centre
    # In a sparse image the next line may be far nearer the centre, and so strong that it would hide any spike.
    is_comparable = distance <= 2 * distance[in_image] + STRONG_LINES
    neighbours = np.concatenate([pooled, np.where(is_comparable, in_image, pooled[0])])
    # The peak of k-space stands out too. Where a line near it was acquired only once, nothing can confirm it.
    is_lone_peak = (distance <= PEAK_LINES) & (series.line[neighbours] != series.line).all(0)
    is_echo = np.abs(scipy.fft.fftfreq(amplitudes.shape[1])) <= 0.25
    # A few neighbours may all be weak by chance, but no sample is expected to be below the noise.
    floor = max(_negligible(amplitudes), NOISE_CREST * float(np.median(amplitudes)))
    is_faulty = np.zeros(len(amplitudes), bool)
    for piece in _pieces(len(amplitudes)):
        envelope = scipy.ndimage.maximum_filter1d(amplitudes[neighbours[:, piece]].max(0), 3, mode="wrap")
        exceeds = amplitudes[piece] > OUTLIER_RATIO * np.maximum(envelope, floor)
        is_faulty[piece] = (exceeds & ~(is_lone_peak[piece, None] & is_echo)).any(1)
    return is_faulty


def _is_noisy(amplitudes: np.ndarray, series: SortedSeries) -> np.ndarray:
    """Find bursts of noise, which may last for many readouts and so hide each other from their neighbours."""
    levels, is_at_peak = np.median(amplitudes, axis=1), series.lines_from_centre <= PEAK_LINES
    at_peak = np.median(levels[is_at_peak]) if is_at_peak.any() else 0
    usual = np.full(len(levels), max(np.percentile(levels, NOISY_PERCENTILE), at_peak, _negligible(amplitudes)))
    for number in np.unique(series.line[is_at_peak]):
        is_own = series.line == number
        usual[is_own] = max(usual[is_own][0], np.median(levels[is_own]))
    # Near the centre, flow can spread a line's signal too, but that keeps its echo.
    has_echo = (series.lines_from_centre <= STRONG_LINES) & (amplitudes.max(1) > ECHO_CREST * levels)
    return (levels > OUTLIER_RATIO * usual) & ~has_echo


def _fills_the_view(data: np.ndarray) -> np.ndarray:
    """Find the readouts ``(n, C, X)`` that are about as strong all along their field of view, as noise is.

    A narrow vessel's signal is as broad in k-space as noise, but lies in one place.
    """
    strength = np.abs(data).max(1)
    return np.percentile(strength, 25, axis=1) > FILLED_SHARE * np.percentile(strength, 90, axis=1)


def _differs_from_repeats(spectra: np.ndarray, coordinates: Sequence[np.ndarray], floor: float) -> np.ndarray:
    """Find readouts that are far from the others of their line and encoding. This sees faults under a strong signal.

    The measure is how far heartbeat and breathing take the other readouts from theirs, above all in the same frame.
    """
    encoding, frame, kz, ky = coordinates
    line = np.ravel_multi_index((encoding, kz, ky), (encoding.max() + 1, kz.max() + 1, ky.max() + 1))
    others = _neighbours((line, frame), (-2, -1, 1, 2))
    repeats = np.bincount(line)[line]
    # Of only two, there is no telling which is the odd one.
    judged = np.flatnonzero(repeats > 2)
    if len(judged) <= 2 * RARE_COUNT:
        return np.zeros(len(spectra), bool)
    distances = np.zeros(len(spectra), np.float32)
    for piece in _pieces(len(judged)):
        rows = judged[piece]
        to_each = [np.abs(spectra[rows] - spectra[other]).max((1, 2)) for other in others[:, rows]]
        distances[rows] = np.where(line[others[:, rows]] == line[rows], to_each, np.inf).min(0)
    usual = np.sort(distances)[-max(RARE_COUNT, int(RARE_SHARE * len(judged)))]
    # Flow changes many lines of its image, so the second largest distance in an image is a real one.
    image = encoding * (frame.max() + 1) + frame
    order = np.lexsort((distances, image))
    below_largest = order[:-1][image[order[:-1]] == image[order[1:]]]
    runner_up = np.zeros(image.max() + 1, np.float32)
    np.maximum.at(runner_up, image[below_largest], distances[below_largest])
    return (repeats >= MIN_REPEATS) & (distances > OUTLIER_RATIO * np.maximum(runner_up[image], max(usual, floor)))
