"""The checks of a result. Each says pass, doubtful or fail, and why, or that it could not be made.

To add one, write a function of the result and list it in ``SCAN_CHECKS`` or ``VELOCITY_CHECKS``. A warning that no
check owns becomes a doubtful check of its own, so none can hide behind a pass.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from flowinfer.runtime.data.corrections import BackgroundCorrection, Correction, Unwrapping
from flowinfer.runtime.data.records import Topic
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.quantities import CONSERVED_SCATTER
from flowinfer.runtime.flow.timing import frame_durations_ms, timing_problem
from flowinfer.runtime.flow.vessels import Vessel
from flowinfer.runtime.solve.residual import POOR_FIT
from flowinfer.runtime.writers.report.findings import Findings, vencs_cm_s
from flowinfer.runtime.writers.report.markup import capitalised, number, sentence

PASS, NOT_CHECKED, DOUBTFUL, FAIL = STATUSES = ("pass", "not checked", "doubtful", "fail")
"""From the best to the worst."""
MAX_OFFSET_CM_S = 0.6
"""A smaller offset changes the cardiac output by under 5% (Gatehouse et al., JCMR 2010)."""
MAX_REJECTED_BEATS = 0.2
MAX_BAD_READOUTS = 0.01
MAX_UNWRAPPED = 0.01
"""Above these shares, rejected heartbeats, bad readouts and unwrapped voxels are doubtful."""
NEAR_VENC = 0.95
"""A peak above this share of the VENC may have wrapped."""
DOUBTFUL_NOISE, FAILED_NOISE = 0.05, 0.15
"""As shares of the VENC. A fully sampled scan has this velocity noise at an SNR of 9 and of 3."""
NOT_RECORDED = "The result does not record this."
OWNERS: dict[str | None, tuple[str, str]] = {
    Topic.ALIASING: ("Velocity aliasing", FAIL),
    Topic.BACKGROUND: ("Background phase", DOUBTFUL),
    Topic.DIRECTIONS: ("Directions", FAIL),
    Topic.FIT: ("Fit to the data", FAIL),
    Topic.FRAMES: ("Frames", DOUBTFUL),
    Topic.METHOD: ("Method", FAIL),
    Topic.ORIENTATION: ("Orientation", DOUBTFUL),
    Topic.READOUTS: ("Readouts", DOUBTFUL),
    Topic.TIMING: ("Timing", DOUBTFUL),
}
"""A warning on this topic belongs to this check, which is then at least this bad."""


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    why: str
    warnings: tuple[str, ...] = ()
    """The reconstruction's warnings on the same matter, as sentences."""


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=STATUSES.index)


def all_checks(result: Result, findings: Findings) -> list[Check]:
    tests = SCAN_CHECKS + VELOCITY_CHECKS if len(result.velocity) else SCAN_CHECKS
    checks = {check.name: check for test in tests for check in test(result)}
    others = []
    for warning in result.remarks.warnings:
        name, status = OWNERS.get(result.remarks.warning_topics.get(warning), ("", DOUBTFUL))
        if check := checks.get(name):
            warnings = (*check.warnings, sentence(warning))
            checks[name] = replace(check, status=worst([check.status, status]), warnings=warnings)
        else:
            others.append(Check("Warning", status, sentence(warning)))
    return [*checks.values(), *_vessels(result, findings), *others]


def vessel_check(result: Result, vessel: Vessel) -> Check:
    """Judge one measurement. The reconstruction's warnings are left out, as the verdict has them."""
    flow = vessel.flow
    cautions = [sentence(line) for line in flow.warnings if line not in result.remarks.warnings]
    if flow.conservation == NOT_CHECKED:
        conservation, why = PASS, "" if cautions else "The measurement gave no warning. "
        why += "Its flow could not be compared with that of neighbouring planes."
    else:
        conservation, planes = flow.conservation, len(flow.plane_flows_ml_s)
        why = f"The net flow differs by {flow.scatter:.1%} over {planes} planes; up to {CONSERVED_SCATTER:.0%} passes."
    status = worst([conservation, DOUBTFUL if cautions else PASS])
    return Check(capitalised(vessel.name), status, " ".join([*cautions, why]))


def _vessels(result: Result, findings: Findings) -> Iterator[Check]:
    if findings.vessels:
        yield from (vessel_check(result, vessel) for vessel in findings.leading)
        if any(vessel.flow.conservation == NOT_CHECKED for vessel in findings.leading):
            yield Check("Conservation", NOT_CHECKED, "It needs three planes or more along a vessel.")
    elif not len(result.velocity):
        yield Check("Vessels", NOT_CHECKED, "The scan has no velocity encoding.")
    elif findings.problem:
        yield Check("Vessels", DOUBTFUL, sentence(f"vessels could not be looked for: {findings.problem}"))
    else:
        yield Check("Vessels", DOUBTFUL, "No vessel was found: nothing flows, or it is too slow, thin or noisy.")


def _pass_if(is_fine: bool | np.bool_) -> str:
    return PASS if is_fine else DOUBTFUL


def _numbers(values: Iterable[float]) -> str:
    return ", ".join(number(value, 1) for value in values)


def _solution(result: Result) -> Iterator[Check]:
    solution = result.solution
    why = f"The images leave a residual of {solution.data_residual:.3f} of the samples' norm; up to {POOR_FIT} passes."
    yield Check("Fit to the data", PASS if solution.data_residual <= POOR_FIT else FAIL, why)
    why = f"Solved with {solution.model} at R = {solution.rate:.1f}."
    if solution.model_trained_on:
        reach = sentence(solution.model_outside_range or "the sampling is within what it was trained for")
        why += f" {reach} Trained on {solution.model_trained_on}."
    yield Check("Method", FAIL if solution.model_outside_range else PASS, why)


def _orientation(result: Result) -> Iterator[Check]:
    if result.is_placed:
        yield Check("Orientation", PASS, "The scan states how it lies in the patient.")
    else:
        yield Check("Orientation", DOUBTFUL, "None is stated, so pictures and velocities are in read, phase and slice.")


def _frames(result: Result) -> Iterator[Check]:
    reading, problem = result.reading, timing_problem(result.times_ms)
    if problem:
        # A static image needs no times, but flow volumes do.
        yield Check("Timing", DOUBTFUL if len(result.velocity) else NOT_CHECKED, sentence(problem))
    else:
        span_ms = frame_durations_ms(result.times_ms).sum()
        yield Check(
            "Timing", PASS, f"The frames span {span_ms:.0f} ms, with time stamps of {reading.tick_ms:g} ms a tick."
        )
    if beats := reading.heartbeats:
        why = f"{beats.median_ms:.0f} ± {beats.deviation_ms:.0f} ms; {beats.rejected} of {beats.count} were rejected."
        yield Check("Heartbeats", _pass_if(beats.rejected <= MAX_REJECTED_BEATS * beats.count), why)
    if frames := ", ".join(map(str, reading.inferred_frames)):
        yield Check("Frames", DOUBTFUL, f"Mostly inferred from their neighbours, counted from 0: {frames}.")
    elif "inferred_frames" in reading.model_fields_set:
        yield Check("Frames", PASS, "No frame is empty, or far thinner than the others.")
    else:
        yield Check("Frames", NOT_CHECKED, NOT_RECORDED)


def _readouts(result: Result) -> Iterator[Check]:
    if "bad_readouts" not in result.reading.model_fields_set:
        yield Check("Readouts", NOT_CHECKED, NOT_RECORDED)
    elif count := result.reading.bad_readouts:
        share = count * result.solution.rate / np.prod(result.images.shape[:-1])
        why = f"Left out, wholly or in part, for a spike or another fault: {count:,}, or {share:.2%} of those acquired."
        yield Check("Readouts", _pass_if(share <= MAX_BAD_READOUTS), why)
    else:
        yield Check("Readouts", PASS, "None was left out.")


def _breathing(result: Result) -> Iterator[Check]:
    if not (breathing := result.reading.breathing):
        yield Check("Breathing", NOT_CHECKED, NOT_RECORDED)
    elif breathing.compensated:
        why = f"It was found in the {breathing.source}, and the images show the end of expiration."
        if breathing.efficiency is not None:
            why += f" The readouts count for {breathing.efficiency:.0%} on average."
        yield Check("Breathing", PASS, why)
    else:
        status = DOUBTFUL if breathing.depth else PASS if breathing.source else NOT_CHECKED
        reason = breathing.reason or "there was nothing to find it from"
        yield Check("Breathing", status, f"Not compensated: {reason}.")


def _correction(entry: Correction) -> Check:
    name = {"maxwell": "Maxwell terms", "background": "Background phase"}.get(entry.name, f"Correction {entry.name}")
    if not entry.applied:
        # Most headers state no Maxwell terms, and the background fit then removes them.
        return Check(name, NOT_CHECKED if entry.name == "maxwell" else DOUBTFUL, f"Not corrected: {entry.reason}.")
    if not isinstance(entry, BackgroundCorrection):
        return Check(name, PASS, "Corrected.")
    why = (
        f"Static tissue read {_numbers(entry.before_cm_s)} cm/s before a fit of order {entry.order}, and "
        f"{_numbers(entry.after_cm_s)} after it (medians of {entry.static_voxels:,} voxels)."
    )
    return Check(name, _pass_if(max(map(abs, entry.after_cm_s)) <= MAX_OFFSET_CM_S), why)


def _corrections(result: Result) -> Iterator[Check]:
    """Give one check for each kind of correction. In a stack of slices it is that of the worst slice."""
    for name in dict.fromkeys(entry.name for entry in result.corrections if entry.name != "unwrap"):
        slices = [(_correction(entry), entry.z) for entry in result.corrections if entry.name == name]
        status = worst(check.status for check, _ in slices)
        (check, z), *alike = [(check, z) for check, z in slices if check.status == status]
        where = f" This is slice z = {z}; {1 + len(alike)} of {len(slices)} slices are judged alike."
        yield check if z is None else replace(check, why=check.why + where)


def _aliasing(result: Result) -> Iterator[Check]:
    peak_cm_s, over_venc = result.checks.peak_cm_s, result.checks.peak_over_venc
    if peak_cm_s is None or over_venc is None:
        yield Check("Velocity aliasing", NOT_CHECKED, "The peak was not compared with the VENC.")
        return
    why = f"The fastest component reaches {peak_cm_s:.0f} cm/s, or {over_venc:.0%} of the VENC, a few voxels aside."
    shares = [entry.share for entry in result.corrections if isinstance(entry, Unwrapping)]
    if not shares:
        why += " Unwrapping did not run."
    elif any(shares):
        why += f" {np.mean(shares):.3%} of the voxels with signal were unwrapped."
    is_fine = over_venc <= (1 if shares else NEAR_VENC) and max(shares, default=0) <= MAX_UNWRAPPED
    yield Check("Velocity aliasing", _pass_if(is_fine), why)


def _noise(result: Result) -> Iterator[Check]:
    share = result.velocity_noise_cm_s.max() / max(vencs_cm_s(result))
    if not np.isfinite(share):
        yield Check("Velocity noise", NOT_CHECKED, "The scan has too few frames to tell.")
        return
    noise = _numbers(result.velocity_noise_cm_s)
    why = f"{noise} cm/s in a voxel, or {share:.1%} of the VENC; up to {DOUBTFUL_NOISE:.0%} passes."
    if result.velocity_error_cm_s is None:
        why += " This is scatter alone: the reconstruction's error is higher, most of all in systole."
    yield Check("Velocity noise", FAIL if share > FAILED_NOISE else _pass_if(share <= DOUBTFUL_NOISE), why)


def _directions(result: Result) -> Iterator[Check]:
    if not (found := result.checks.divergence):
        why = "The test needs three directions, a 3D scan with an orientation, and enough flow."
        yield Check("Directions", NOT_CHECKED, why)
        return
    why = (
        f"The divergence is {found.stated_per_s:.1f} /s as stated, and {found.best_other_per_s:.1f} /s with the best "
        f"other choice, {found.best_other}. A reversal of all three does not show here: in systole the descending "
        "aorta must flow to the feet."
    )
    yield Check("Directions", FAIL if found.is_suspect else _pass_if(found.stated_per_s <= found.best_other_per_s), why)


SCAN_CHECKS = (_solution, _orientation, _frames, _readouts, _breathing)
VELOCITY_CHECKS = (_corrections, _aliasing, _noise, _directions)
