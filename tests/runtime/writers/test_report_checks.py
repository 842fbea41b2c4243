"""Each check of the report can pass, and can turn doubtful or fail."""

from dataclasses import replace

import numpy as np
import pytest
from analytic_vessels import axial, straight
from support import from_images

from flowinfer.runtime import KSpace, reconstruct
from flowinfer.runtime.data.corrections import BackgroundCorrection, Checks, Correction, DivergenceCheck, Unwrapping
from flowinfer.runtime.data.records import Breathing, Heartbeats, Remarks, Topic
from flowinfer.runtime.data.result import remarks_on_scan
from flowinfer.runtime.writers.report.checks import OWNERS, all_checks
from flowinfer.runtime.writers.report.findings import Findings

NO_FINDINGS = Findings([], "", 0, np.zeros(3), 100)


def background(after_cm_s, z=None):
    return BackgroundCorrection(order=1, static_voxels=900, before_cm_s=[2], after_cm_s=[after_cm_s], z=z)


def divergence(other_per_s, is_suspect=False):
    found = DivergenceCheck(stated_per_s=10, best_other_per_s=other_per_s, best_other="a,b,c", is_suspect=is_suspect)
    return {"checks": Checks(divergence=found)}


def checks_of(result):
    return {check.name: check for check in all_checks(result, Findings.of(result))}


@pytest.fixture(scope="module")
def sound():
    result = axial([straight((0, 0, 0), (0, 0, 1), 12, 70)], slices=5)
    return replace(
        result,
        remarks=Remarks(),
        corrections=(background(0.1), Unwrapping(share=0)),
        checks=Checks(peak_cm_s=290, peak_over_venc=0.97),
        reading=result.reading.changed(inferred_frames=(), bad_readouts=0),
    )


def test_a_sound_scan_raises_no_doubt(sound):
    checks = checks_of(sound)
    assert {check.status for check in checks.values()} == {"pass", "not checked"}
    assert checks["Vessel 1"].status == "pass"


@pytest.mark.parametrize(
    ("change", "name", "status", "words"),
    [
        ({"solution": {"data_residual": 0.7}}, "Fit to the data", "fail", "0.700"),
        ({"solution": {"model_trained_on": "x", "model_outside_range": "R is high"}}, "Method", "fail", "R is high"),
        ({"reading": {"inferred_frames": (3, 5)}}, "Frames", "doubtful", "3, 5"),
        ({"reading": {"bad_readouts": 3}}, "Readouts", "pass", ": 3, or"),
        ({"reading": {"bad_readouts": 2000}}, "Readouts", "doubtful", "2,000"),
        (
            {"reading": {"heartbeats": Heartbeats(median_ms=900, deviation_ms=9, count=10, rejected=3)}},
            "Heartbeats",
            "doubtful",
            "3 of 10",
        ),
        ({"reading": {"breathing": Breathing()}}, "Breathing", "not checked", "nothing to find it from"),
        ({"reading": {"breathing": Breathing(source="navigator", reason="it is still")}}, "Breathing", "pass", "still"),
        (
            {"reading": {"breathing": Breathing(source="navigator", reason="few", depth=(0, 1))}},
            "Breathing",
            "doubtful",
            "few",
        ),
        ({"times_ms": np.zeros(12)}, "Timing", "doubtful", "no frame times"),
        ({"corrections": (background(0.1, 0), background(0.9, 1))}, "Background phase", "doubtful", "z = 1; 1 of 2"),
        (
            {"corrections": (Correction(name="background", applied=False, reason="off"),)},
            "Background phase",
            "doubtful",
            "off",
        ),
        ({"corrections": (Unwrapping(share=0.03),)}, "Velocity aliasing", "doubtful", "3.000%"),
        ({"corrections": ()}, "Velocity aliasing", "doubtful", "did not run"),
        ({"velocity_noise_cm_s": np.array([18.0])}, "Velocity noise", "doubtful", "6.0%"),
        ({"velocity_noise_cm_s": np.array([60.0])}, "Velocity noise", "fail", "20.0%"),
        (divergence(12), "Directions", "pass", "12.0 /s"),
        (divergence(9), "Directions", "doubtful", "9.0 /s"),
        (divergence(5, is_suspect=True), "Directions", "fail", "a,b,c"),
        ({"remarks": Remarks(warnings=("a site's gadget is unhappy",))}, "Warning", "doubtful", "gadget is unhappy"),
    ],
)
def test_a_trouble_shows_in_its_check(sound, change, name, status, words):
    fields = {key: getattr(sound, key).changed(**new) if isinstance(new, dict) else new for key, new in change.items()}
    check = checks_of(replace(sound, **fields))[name]
    assert check.status == status
    assert words in check.why


@pytest.mark.parametrize("topic", Topic)
def test_a_warning_on_one_slice_goes_to_the_check_of_its_topic(sound, topic):
    first, second = (replace(sound, reading=sound.reading.changed(series={"slice": number})) for number in (0, 1))
    remarks = remarks_on_scan([first, second.warned("in any words", topic=topic)])
    name, status = OWNERS[topic]
    check = {check.name: check for check in all_checks(replace(sound, remarks=remarks), NO_FINDINGS)}[name]
    assert (check.status, check.warnings) == (status, ("Slice-1: in any words.",))


def test_flow_that_is_not_conserved_fails(sound):
    leaking = sound.velocity * np.float32([1, 1.12, 0.88, 1.12, 0.88])[:, None, None]
    assert checks_of(replace(sound, velocity=leaking))["Vessel 1"].status == "fail"


def test_aliased_images_fail():
    kspace = np.random.default_rng(0).standard_normal((1, 1, 1, 1, 16, 8)).astype(np.complex64)
    result = reconstruct(KSpace(kspace, np.abs(np.arange(16)[None] - 8) < 5), model="zero-filled")
    assert checks_of(result)["Method"].status == "fail"


def test_a_scan_without_flow_says_so():
    still = reconstruct(from_images(np.ones((2, 8, 1, 16, 16))), venc=100, directions="slice", model="zero-filled")
    assert checks_of(still)["Vessels"].why.startswith("No vessel was found")
