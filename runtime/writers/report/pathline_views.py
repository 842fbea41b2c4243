"""The section with the pathlines at peak systole, drawn over the angiogram."""

from xml.etree.ElementTree import Element

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.pathlines import Pathlines, seeds_in, trace_pathlines
from flowinfer.runtime.writers.report import drawing
from flowinfer.runtime.writers.report.findings import Findings, frame_name
from flowinfer.runtime.writers.report.markup import aside, element, section, sentence
from flowinfer.runtime.writers.views import View, angiogram, orthogonal_views

PARTICLES = 320
DURATION_MS = 80
"""Systolic blood moves a few diameters of the aorta in this time, and errors have no time to pile up."""
DRAWN_STEPS = 16
COLOURS = 16
BACKDROP_BRIGHTNESS = 0.55


def pathline_section(result: Result, findings: Findings) -> Element | None:
    """Without pathlines, a volume still gets its angiogram. A single slice gets no section."""
    if not len(result.velocity) or len(result.mask) == 1:
        return None
    try:
        lines = _at_peak_systole(result, findings)
    except FlowError as error:
        return section("pathlines", "Angiogram", _views(result, findings, None), aside(sentence(str(error))))
    start_ms, end_ms = lines.times_ms[[0, -1]]
    return section(
        "pathlines",
        "Pathlines at peak systole",
        _views(result, findings, lines),
        aside(
            drawing.colour_bar(drawing.SPEED_COLOURS, 0, findings.limit_cm_s),
            f" Particles start in the vessels and are followed from {start_ms:.0f} to {end_ms:.0f} ms, "
            f"round {frame_name(result, findings.frame)}. Behind them is the angiogram.",
        ),
    )


def _at_peak_systole(result: Result, findings: Findings) -> Pathlines:
    if not findings.vessels:
        raise FlowError("there is no vessel to start pathlines in")
    peak_ms = float(result.times_ms[findings.frame])
    start_ms, end_ms = np.clip([peak_ms - DURATION_MS / 2, peak_ms + DURATION_MS / 2], *result.times_ms[[0, -1]])
    lines = trace_pathlines(result, seeds_in(findings.vessels, PARTICLES), start_ms, end_ms)
    kept = np.unique(np.linspace(0, len(lines.times_ms) - 1, DRAWN_STEPS + 1).round().astype(int))
    return Pathlines(lines.times_ms[kept], lines.positions_mm[kept])


def _views(result: Result, findings: Findings, lines: Pathlines | None) -> Element:
    views, figures = orthogonal_views(result), []
    for view, width_px in zip(views, drawing.widths_px(views), strict=True):
        image = angiogram(result, view).clip(0, 1) * (BACKDROP_BRIGHTNESS if lines else 1)
        paths = _paths(view, lines, findings.limit_cm_s) if lines else None
        figures.append(drawing.framed(view, drawing.drawn(view, image, paths), width_px))
    return element("div", figures, class_="views")


def _paths(view: View, lines: Pathlines, limit_cm_s: float) -> list[Element]:
    """Return one path for each colour, with the fastest on top."""
    points = view.project(lines.positions_mm.reshape(-1, 3)).T.reshape(len(lines.times_ms), -1, 2)
    segments = np.concatenate([points[:-1], points[1:]], -1)
    levels = np.minimum(np.floor(COLOURS * lines.speeds_cm_s / limit_cm_s), COLOURS - 1)
    colours = drawing.as_bytes(drawing.coloured((np.arange(COLOURS) + 0.5) / COLOURS, drawing.SPEED_COLOURS))
    return [
        element(
            "path",
            d="".join("M{:.1f} {:.1f} {:.1f} {:.1f}".format(*ends) for ends in segments[levels == level].tolist()),
            stroke=drawing.css_colour(colour),
            class_="pathline",
        )
        for level, colour in enumerate(colours)
    ]
