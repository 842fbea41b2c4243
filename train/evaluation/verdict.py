"""The answer to whether a protocol may be used, in words and as a table."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowinfer.runtime.system.spreadsheet import write_csv
from flowinfer.train.evaluation.agreement import (
    FRAME_FLOW,
    LIMITS_IN_DEVIATIONS,
    VOXEL_VELOCITY,
    Agreement,
    Answer,
    Pairs,
)
from flowinfer.train.evaluation.trials import Trial


class Wording(NamedTuple):
    name: str
    unit: str
    digits: int

    def show(self, value: float, sign: str = "") -> str:
        return "unknown" if np.isnan(value) else f"{value:{sign}.{self.digits}f} {self.unit}".strip()


WORDINGS = {
    "net_volume_ml": Wording("net volume", "mL", 1),
    "regurgitant_fraction": Wording("regurgitant fraction", "", 3),
    "peak_flow_ml_s": Wording("peak flow", "mL/s", 0),
    "peak_velocity_cm_s": Wording("peak velocity", "cm/s", 1),
    FRAME_FLOW: Wording("flow of a frame", "mL/s", 1),
    VOXEL_VELOCITY: Wording("velocity of a voxel", "cm/s", 1),
}
COLUMNS = (
    *("case", "sampling", "R", "model", "vessel", "quantity", "reference", "undersampled", "difference"),
    *("difference_sd", "reference_noise", "noise_share", "tolerance", "answer"),
)
LIMITS = (
    "Each answer is for one subject and one drawing of the pattern, measured in the reference's contours. It says "
    "nothing of what both scans share, such as background phase and partial volume, or of a shorter scan's motion."
)


def headline(trial: Trial) -> str:
    """Return the answer with its reasons, as one line."""
    if trial.answer is Answer.YES:
        vessels = ", ".join(agreement.vessel for agreement in trial.agreements)
        return f"YES: {trial.protocol} keeps every number within its tolerance in: {vessels}."
    reasons = []
    for agreement in trial.agreements:
        own = [
            _reason(WORDINGS[name], pairs) for name, pairs in agreement.numbers.items() if pairs.answer is trial.answer
        ]
        if agreement.has_aliased_reference:
            own.append("the reference itself may be aliased")
        if own:
            reasons.append(f"In {agreement.vessel}, {', and '.join(own)}.")
    if trial.outside_range:
        reasons.append(f"The model is not reliable here: {trial.outside_range}.")
    return f"{trial.answer.upper()}: {trial.protocol}. {' '.join(reasons)}"


def _reason(wording: Wording, pairs: Pairs) -> str:
    if np.isnan(pairs.bias):
        return f"the {wording.name} cannot be measured"
    off = f"the {wording.name} is off by {wording.show(pairs.bias, '+')} ({wording.show(pairs.tolerance)} allowed)"
    return off if pairs.answer is Answer.NO else f"{off} while the reference's noise is {wording.show(pairs.noise)}"


def verdict_text(trials: Sequence[Trial], unchecked: Mapping[str, str]) -> str:
    """Return Markdown with all answers first, and then their numbers. ``unchecked`` says why some have none."""
    lines = ["# May I use this protocol?", ""]
    lines += [f"- {_escaped(trial.case)}: {_escaped(headline(trial))}" for trial in trials]
    lines += [f"- {_escaped(name)}: NOT CHECKED: {_escaped(reason)}." for name, reason in unchecked.items()]
    lines += ["", LIMITS]
    for trial in trials:
        lines += ["", f"## {_escaped(trial.case)}, {_escaped(trial.protocol)}"]
        for agreement in trial.agreements:
            lines += ["", f"### {agreement.vessel}: {agreement.answer}", "", *_vessel_lines(agreement)]
    return "\n".join(lines) + "\n"


def _vessel_lines(agreement: Agreement) -> Iterator[str]:
    yield "| | Reference | Undersampled | Difference | Allowed | Reference's noise | Usable |"
    yield "|---" * 7 + "|"
    for name, pairs in agreement.numbers.items():
        wording = WORDINGS[name]
        cells = [wording.show(values.item()) for values in (pairs.reference, pairs.undersampled)]
        cells += [wording.show(pairs.bias, "+"), wording.show(pairs.tolerance), wording.show(pairs.noise)]
        yield f"| {wording.name.capitalize()} | {' | '.join(cells)} | {pairs.answer} |"
    yield ""
    for name, pairs in agreement.series.items():
        wording = WORDINGS[name]
        share = (
            "" if np.isnan(pairs.noise_share) else f", which makes {pairs.noise_share:.0%} of the squared difference"
        )
        yield (
            f"- The {wording.name} differs by {wording.show(pairs.bias, '+')} on average, with 95% limits of "
            f"{wording.show(LIMITS_IN_DEVIATIONS * pairs.deviation)} either way. The reference's own noise is "
            f"{wording.show(pairs.noise)}{share}."
        )
    of_reference = agreement.reference.warnings
    yield from (f"- Warning on the reference: {_escaped(text)}." for text in of_reference)
    yield from (f"- Warning: {_escaped(text)}." for text in agreement.undersampled.warnings if text not in of_reference)


def _escaped(text: str) -> str:
    """Return text that Markdown shows as it is."""
    return re.sub(r"([\\`*\[<|])", r"\\\1", " ".join(text.split()))


def write_vessel_table(trials: Sequence[Trial], path: Path) -> None:
    """Write one row for each trial, vessel and quantity."""
    rows: list[Sequence[object]] = [COLUMNS]
    for trial in trials:
        for agreement in trial.agreements:
            for name, pairs in (agreement.numbers | agreement.series).items():
                is_judged = name in agreement.numbers
                rows.append(
                    [
                        *(trial.case, trial.undersampling.name, float(trial.rate), trial.model, agreement.vessel, name),
                        *(float(pairs.reference.mean()), float(pairs.undersampled.mean()), pairs.bias, pairs.deviation),
                        *(pairs.noise, np.nan if is_judged else pairs.noise_share, pairs.tolerance),
                        pairs.answer if is_judged else "",
                    ]
                )
    write_csv(path, rows)
