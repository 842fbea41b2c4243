"""Steps from images to corrected phase differences. Each correction records what it did, or why it did nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flowinfer.runtime.data.corrections import STILL_ALIASED, BackgroundCorrection, MaxwellCorrection, Unwrapping
from flowinfer.runtime.data.encoding import flow_products
from flowinfer.runtime.data.geometry import voxel_positions_mm
from flowinfer.runtime.data.ownership import owned
from flowinfer.runtime.data.records import Topic
from flowinfer.runtime.data.series import Images, Phases
from flowinfer.runtime.flow.corrections.background import fit_background
from flowinfer.runtime.flow.corrections.hollows import hollow_cores
from flowinfer.runtime.flow.corrections.jets import fast_voxels, turns_of_jets
from flowinfer.runtime.flow.corrections.maxwell import MAGNET_AXES, TERMS, maxwell_correction_rad, stated_coefficients
from flowinfer.runtime.flow.corrections.rings import turns_within_rings
from flowinfer.runtime.flow.corrections.stillness import Stillness
from flowinfer.runtime.flow.corrections.unwrapping import (
    TURN,
    coherent_voxels,
    turns_by_continuity,
    turns_from_spare_equation,
    wrapped,
)
from flowinfer.runtime.steps.base import Step

BRIGHT_PERCENTILE = 99
TOP_PERCENTILE, SMALL_OBJECT_CONTRAST = 99.9, 4
"""If this percentile is so many times the other, the other is noise."""
SIGNAL_SHARE = 0.12
"""A voxel has no signal below this share of the magnitude of bright tissue."""
CERTAIN_SIGNAL_SHARE = 3 * SIGNAL_SHARE
"""Above this share a voxel has signal, whatever its phase does."""
MIN_COHERENCE = 0.3
"""Between the two shares, the sum of a voxel's phase differences over the frames must keep this much of its length."""
SWITCHED_OFF = "switched off"


class SubtractPhases(Step):
    """Take each encoding's phase against the first, and find where there is signal."""

    takes, gives = Images, Phases
    activity = "velocity"

    def process(self, images: Images) -> Iterator[Phases]:
        count = len(images.acquired.encoding.rad_per_cm_s)
        magnitude = np.empty(images.values.shape[1:], np.float32)
        phases_rad = np.empty((count, *magnitude.shape), np.float32)
        power_sum = np.zeros(magnitude.shape[1:], np.float32)
        product_sum = np.zeros((count, *magnitude.shape[1:]), np.complex64)
        # Raw data comes on any scale, and its squares could overflow or vanish in single precision.
        peak = max(*(np.abs(volume).max() for volume in images.values[0]), np.finfo(np.float32).tiny)
        for frame in range(len(magnitude)):
            values = images.values[:, frame] * (1 / peak)  # Complex division is slow.
            power = np.square(np.abs(values)).mean(0)
            products = flow_products(values[: 1 + count])
            magnitude[frame] = np.sqrt(power)
            phases_rad[:, frame] = np.angle(products)
            product_sum += products
            power_sum += power
        mean = magnitude.mean(0)
        bright = _bright_level(mean)
        signal = mean > SIGNAL_SHARE * bright
        if count:  # Noise is as bright as this in a poor scan, but its phase differences cancel over the frames.
            is_coherent = np.abs(product_sum).max(0) > MIN_COHERENCE * power_sum
            signal &= is_coherent | (mean > CERTAIN_SIGNAL_SHARE * bright)
        magnitude *= peak
        yield Phases(images, magnitude, signal, phases_rad)


def _bright_level(magnitude: np.ndarray) -> float:
    """Return the magnitude of bright tissue. A thin tube in air fills too little of the image to set a percentile."""
    usual, top = np.percentile(magnitude, (BRIGHT_PERCENTILE, TOP_PERCENTILE))
    return top if top > SMALL_OBJECT_CONTRAST * usual else usual


class CorrectionStep(Step):
    takes = gives = Phases
    activity = "corrections"

    def process(self, phases: Phases) -> Iterator[Phases]:
        yield self.correct(phases) if len(phases.values_rad) else phases

    def correct(self, phases: Phases) -> Phases:
        raise NotImplementedError


def _with_offset(phases_rad: np.ndarray, offset_rad: np.ndarray) -> np.ndarray:
    """Add ``offset_rad (V - 1, Z, Y, X)`` to each frame of ``phases_rad``, in its own memory if that is ours."""
    phases_rad = owned(phases_rad)
    for frame in phases_rad.swapaxes(0, 1):
        frame[...] = wrapped(frame + offset_rad)
    return phases_rad


class CorrectMaxwell(CorrectionStep):
    """Remove the phase of concomitant fields. The layout of the coefficients is known only for two encodings."""

    settings = ("maxwell",)

    def correct(self, phases: Phases) -> Phases:
        header, acquired = self.context.header, phases.acquired
        if not self.context.settings.maxwell:
            return phases.uncorrected("maxwell", SWITCHED_OFF)
        if not (coefficients := stated_coefficients(header)):
            return phases.uncorrected("maxwell", "the header has no coefficients")
        if len(phases.values_rad) > 1:
            return self._left_to_fit(phases, "the layout of the coefficients is known only for two encodings")
        patient_position = header.text("measurementInformation/patientPosition").upper()
        if patient_position not in MAGNET_AXES or not acquired.has_orientation:
            return self._left_to_fit(phases, "the header does not say how the patient lies in the magnet")
        shape = phases.signal.shape
        position_mm = voxel_positions_mm(acquired.geometry.affine(shape), shape)
        offset_rad = maxwell_correction_rad(coefficients, position_mm, patient_position)
        return phases.corrected(
            MaxwellCorrection(coefficients=coefficients[:TERMS]),
            values_rad=_with_offset(phases.values_rad, offset_rad[None].astype(np.float32)),
        )

    @staticmethod
    def _left_to_fit(phases: Phases, reason: str) -> Phases:
        return phases.uncorrected("maxwell", reason).noted(f"Maxwell terms are left to the background fit: {reason}")


class CorrectBackground(CorrectionStep):
    """Subtract the smooth phase that static tissue shows."""

    settings = ("background",)

    def correct(self, phases: Phases) -> Phases:
        order = self.context.settings.background
        if order == "off":
            return phases.uncorrected("background", SWITCHED_OFF)
        stillness = Stillness.of(phases.values_rad, phases.magnitude.mean(0), phases.signal)
        fit = fit_background(stillness, phases.signal, len(phases.magnitude), order)
        if isinstance(fit, str):
            phases = phases.uncorrected("background", fit, static_voxels=int(stillness.is_still.sum()))
            return phases.warned(f"the background phase was not corrected: {fit}", topic=Topic.BACKGROUND)

        def median_cm_s(values_rad: np.ndarray) -> list[float]:
            return np.median(phases.acquired.encoding.cm_s_per_rad @ values_rad, 1).tolist()

        before_rad = stillness.mean_rad[:, fit.static]
        record = BackgroundCorrection(
            order=fit.order,
            static_voxels=int(fit.static.sum()),
            before_cm_s=median_cm_s(before_rad),
            after_cm_s=median_cm_s(wrapped(before_rad - fit.offset_rad[:, fit.static])),
        )
        return phases.corrected(record, values_rad=_with_offset(phases.values_rad, -fit.offset_rad))


class UnwrapPhase(CorrectionStep):
    """Undo phase wraps by continuity and by redundant encodings, and mark the voxels that may still be aliased."""

    settings = ("unwrap",)

    def correct(self, phases: Phases) -> Phases:
        if not self.context.settings.unwrap:
            return phases.uncorrected("unwrap", SWITCHED_OFF)
        values, signal, images = owned(phases.values_rad), phases.signal, phases.images.values
        coarser = phases.acquired.encoding.coarser_rows()
        wraps = np.zeros(values.shape, np.int8)
        unresolved = np.zeros(signal.shape, bool)

        def add(row: int, turns: np.ndarray, part: tuple[Any, ...] = ()) -> None:
            wraps[row][part] += turns
            values[row][part] += TURN * turns

        for row in (row for row in range(len(values)) if row not in coarser):
            coherent = coherent_voxels(values[row], signal)
            add(row, turns_by_continuity(values[row], coherent))
            is_fast = fast_voxels(values[row], coherent)
            for frame, phase in enumerate(values[row]):
                if (turns := turns_within_rings(phase, coherent, is_fast)) is not None:
                    add(row, turns, (frame,))
            points, turns, is_doubtful = turns_of_jets(values[row], coherent)
            add(row, turns, (slice(None), *points))
            unresolved[*points] |= is_doubtful
            for phase, reference, encoded in zip(values[row], images[0], images[1 + row], strict=True):
                unresolved |= hollow_cores(phase, reference, encoded, signal)
        for row, (other, ratio) in coarser.items():
            add(row, (np.rint((ratio * values[other] - values[row]) / TURN) * signal).astype(np.int8))
        if self.context.settings.scheme == "five-point":
            for row, turns in enumerate(turns_from_spare_equation(values) * signal):
                add(row, turns)
        share = int(np.count_nonzero(wraps.any(0))) / max(1, len(phases.magnitude) * int(signal.sum()))
        doubtful = int(unresolved.sum())
        phases = phases.corrected(
            Unwrapping(share=share, unresolved_voxels=doubtful),
            values_rad=values,
            wraps=wraps if share else None,
            unresolved_wraps=unresolved if doubtful else None,
        )
        return phases.warned(f"{doubtful} voxels {STILL_ALIASED}", topic=Topic.ALIASING) if doubtful else phases
