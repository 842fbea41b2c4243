"""Steps from images to corrected phase differences. Each correction records what it did, or why it did nothing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowinfer.runtime.flow.corrections.background import MIN_FRAMES, Background, fit_background, static_tissue
from flowinfer.runtime.flow.corrections.maxwell import MAGNET_AXES, maxwell_correction_rad, stated_coefficients
from flowinfer.runtime.flow.corrections.unwrapping import TURN, turns_by_continuity, turns_from_spare_equation, wrapped
from flowinfer.runtime.steps.base import Images, Phases, Step

SIGNAL_SHARE = 0.12
"""Of the magnitude of bright tissue."""
MIN_COHERENCE = 0.3
SWITCHED_OFF = "switched off"


class SubtractPhases(Step):
    """Take each encoding's phase against the first, and find where there is signal."""

    takes, gives = Images, Phases
    activity = "velocity"

    def process(self, images: Images) -> Iterator[Phases]:
        values, count = images.values, len(images.acquired.encoding.rad_per_cm_s)
        magnitude = np.empty(values.shape[1:], np.float32)
        phases_rad = np.empty((count, *magnitude.shape), np.float32)
        most = np.zeros(magnitude.shape[1:], np.float32)
        total = np.zeros((count, *magnitude.shape[1:]), np.complex64)
        for frame in range(len(magnitude)):
            squares = np.square(np.abs(values[:, frame]))
            magnitude[frame] = np.sqrt(squares.mean(0))
            products = values[1 : 1 + count, frame] * values[0, frame].conj()
            phases_rad[:, frame] = np.angle(products)
            total += products
            most += squares.mean(0)
        mean = magnitude.mean(0)
        signal = mean > SIGNAL_SHARE * np.percentile(mean, 99)
        if count:  # Noise is as bright as this in a poor scan, but its phase differences cancel over the frames.
            agreement = np.abs(total).max(0)
            signal &= (agreement > MIN_COHERENCE * most) | (mean > 3 * SIGNAL_SHARE * np.percentile(mean, 99))
        yield Phases(images, magnitude, signal, phases_rad)


class Correction(Step):
    takes = gives = Phases
    activity = "corrections"

    def process(self, phases: Phases) -> Iterator[Phases]:
        yield self.correct(phases) if len(phases.values_rad) else phases

    def correct(self, phases: Phases) -> Phases:
        raise NotImplementedError


def _add(phases: Phases, offset_rad: np.ndarray) -> None:
    """``offset_rad`` is ``(V - 1, Z, Y, X)``."""
    for frame in phases.values_rad.swapaxes(0, 1):
        frame[...] = wrapped(frame + offset_rad)


class CorrectMaxwell(Correction):
    """Only the layout for two encodings is known."""

    settings = ("maxwell",)

    def correct(self, phases: Phases) -> Phases:
        header, acquired = self.context.header, phases.acquired
        if not self.context.settings.maxwell:
            return phases.recorded("maxwell", reason=SWITCHED_OFF)
        if not (coefficients := stated_coefficients(header)):
            return phases.recorded("maxwell", reason="the header has no coefficients")
        lying = header.text("measurementInformation/patientPosition").upper()
        if len(phases.values_rad) > 1:
            reason = "the layout of the coefficients is known only for two encodings"
        elif lying not in MAGNET_AXES or not acquired.has_orientation:
            reason = "the header does not say how the patient lies in the magnet"
        else:
            affine, shape = acquired.geometry.affine(phases.signal.shape), phases.signal.shape
            position_mm = np.tensordot(affine[:3], [*np.indices(shape)[::-1], np.ones(shape)], 1)
            _add(phases, maxwell_correction_rad(coefficients, position_mm, lying)[None].astype(np.float32))
            return phases.recorded("maxwell", coefficients=coefficients[:4])
        self.context.notes.append(f"Maxwell terms are left to the background fit: {reason}")
        return phases.recorded("maxwell", reason=reason)


class CorrectBackground(Correction):
    settings = ("background",)

    def correct(self, phases: Phases) -> Phases:
        order = self.context.settings.background
        if isinstance(order, str):
            return phases.recorded("background", reason=SWITCHED_OFF)
        static, mean_rad = static_tissue(phases.values_rad, phases.signal), phases.values_rad.mean(1)
        if phases.values_rad.shape[1] < MIN_FRAMES:
            fit: object = f"static tissue cannot be told from flow in under {MIN_FRAMES} frames"
        else:
            fit = fit_background(mean_rad, static, phases.signal, order)
        if not isinstance(fit, Background):
            self.context.warnings.append(f"the background phase was not corrected: {fit}")
            return phases.recorded("background", reason=fit, static_voxels=int(static.sum()))
        _add(phases, -fit.offset_rad)
        before, after = (
            np.median(phases.acquired.encoding.cm_s_per_rad @ each[:, static], 1).tolist()
            for each in (mean_rad, mean_rad - fit.offset_rad)
        )
        return phases.recorded(
            "background", order=fit.order, static_voxels=int(static.sum()), before_cm_s=before, after_cm_s=after
        )


class UnwrapPhase(Correction):
    """By continuity, and by the redundant encodings of five-point and dual-VENC scans."""

    settings = ("unwrap",)

    def correct(self, phases: Phases) -> Phases:
        if not self.context.settings.unwrap:
            return phases.recorded("unwrap", reason=SWITCHED_OFF)
        values, signal = phases.values_rad, phases.signal
        coarser = phases.acquired.encoding.coarser_rows()
        wraps = np.zeros(values.shape, np.int8)

        def add(row: int, turns: np.ndarray) -> None:
            wraps[row] += turns
            values[row] += TURN * turns

        for row in range(len(values)):
            if row not in coarser:
                add(row, turns_by_continuity(values[row], signal))
        for row, (other, ratio) in coarser.items():
            add(row, (np.rint((ratio * values[other] - values[row]) / TURN) * signal).astype(np.int8))
        if self.context.settings.scheme == "five-point":
            for row, turns in enumerate(turns_from_spare_equation(values) * signal):
                add(row, turns)
        share = int(np.count_nonzero(wraps.any(0))) / max(1, len(phases.magnitude) * int(signal.sum()))
        return replace(phases, wraps=wraps if share else None).recorded("unwrap", share=share)
