"""The section on the vessels: for each its numbers, its curve, and its contour on the anatomy."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.quantities import Flow
from flowinfer.runtime.flow.timing import time_axis
from flowinfer.runtime.flow.vessels import Vessel
from flowinfer.runtime.writers.report import drawing
from flowinfer.runtime.writers.report.charts import Chart
from flowinfer.runtime.writers.report.checks import FAIL, Check, vessel_check
from flowinfer.runtime.writers.report.findings import Findings, frame_name
from flowinfer.runtime.writers.report.markup import aside, badge, capitalised, counted, element, number, section
from flowinfer.runtime.writers.views import (
    CENTRE_LINE_COLOUR,
    CONTOUR_COLOUR,
    CloseUp,
    View,
    place_of,
    velocity_opacity,
)

MOST_CARDS = 12
ALWAYS_OPEN = 3
"""Further cards are folded, so that the rest of the page stays within reach."""
MOST_DOTS = 100
PICTURE_PX = 156
CHART_SIZE_PX = (310, 190)
SHOWN_NUMBERS = {
    "net_volume_ml": ("Net volume", "mL", 1),
    "forward_volume_ml": ("Forward", "mL", 1),
    "backward_volume_ml": ("Backward", "mL", 1),
    "regurgitant_fraction": ("Regurgitant fraction", "", 2),
    "mean_flow_ml_s": ("Mean flow", "mL/s", 1),
    "peak_flow_ml_s": ("Peak flow", "mL/s", 0),
    "peak_velocity_cm_s": ("Peak velocity", "cm/s", 0),
    "area_cm2": ("Area", "cm\N{SUPERSCRIPT TWO}", 1),
}
"""Each number's label, unit and usual decimals."""
MOST_DECIMALS = 3


def vessel_section(result: Result, findings: Findings, checks: Sequence[Check]) -> Element | None:
    if not findings.vessels:
        return None
    names = {capitalised(vessel.name) for vessel in findings.vessels}
    failed = ", ".join(check.name for check in checks if check.status == FAIL and check.name not in names)
    cards = [_card(result, vessel, failed) for vessel in findings.vessels[:MOST_CARDS]]
    folded = cards[ALWAYS_OPEN:]
    unshown = len(findings.vessels) - len(cards)
    return section(
        "vessels",
        "Vessels",
        cards[:ALWAYS_OPEN],
        element("details", element("summary", counted(len(folded), "more vessel")), folded) if folded else None,
        aside(f"Not shown: {counted(unshown, 'smaller vessel')}, which flow-measure lists.") if unshown else None,
        aside(
            "Check that each contour follows its lumen. ± is one standard deviation, and does not cover a bias of the "
            "reconstruction. Grey curves are the neighbouring planes.",
            " Shaded frames are mostly inferred." if result.reading.inferred_frames else None,
        ),
    )


def _card(result: Result, vessel: Vessel, failed: str) -> Element:
    """If the scan has ``failed`` checks, no vessel passes, however well it measures."""
    flow, check = vessel.flow, vessel_check(result, vessel)
    if failed:
        check = Check(check.name, FAIL, f"The scan failed these checks: {failed}. {check.why}")
    axes = "LPS" if result.is_placed else "read, phase, slice"
    centre, normal = (
        ", ".join(number(value, digits) for value in values)
        for values, digits in ((flow.centre_mm, 0), (flow.normal, 2))
    )
    place = element("span", f"at ({centre}) mm, positive along ({normal}), in {axes}", class_="aside")
    return element(
        "article",
        element("header", element("h3", check.name), badge(check.status), place),
        element("div", _numbers(flow), _curve(result, flow), _pictures(result, vessel), class_="row"),
        aside(check.why, f" The pictures show {frame_name(result, flow.peak_frame)}."),
        class_="card",
    )


def _numbers(flow: Flow) -> Element:
    rows, values = [], flow.summary()
    for name, (label, unit, digits) in SHOWN_NUMBERS.items():
        deviation = flow.uncertainty[name]
        # In a small vessel, more decimals keep the uncertainty from reading as zero.
        while 0 < deviation < 0.5 * 10**-digits and digits < MOST_DECIMALS:
            digits += 1
        cells = number(values[name], digits), f"± {number(deviation, digits)}" if np.isfinite(deviation) else "", unit
        rows.append(element("tr", element("th", label), (element("td", cell) for cell in cells), data_number=name))
    return element("table", rows, class_="numbers")


def _curve(result: Result, flow: Flow) -> Element:
    x, label = time_axis(flow.times_ms)
    chart, inferred = Chart.round(x, flow.plane_flows_ml_s, CHART_SIZE_PX), result.reading.inferred_frames
    borders = np.r_[x[0], (x[1:] + x[:-1]) / 2, x[-1]]
    dots = [
        chart.dot(
            x[frame],
            value,
            "inferred" if frame in inferred else "measured",
            f"{value:.1f} mL/s in {frame_name(result, frame)}",
        )
        for frame, value in enumerate(flow.flow_ml_s if len(x) <= MOST_DOTS else [])
    ]
    return chart.drawn(
        capitalised(label),
        "Flow (mL/s)",
        (chart.band(borders[frame], borders[frame + 1], "inferred") for frame in inferred),
        (chart.curve(x, plane, "plane") for plane in flow.plane_flows_ml_s),
        chart.curve(x, flow.flow_ml_s, "curve"),
        dots,
    )


def _pictures(result: Result, vessel: Vessel) -> Element:
    flow = vessel.flow

    def figure(
        view: View, image: np.ndarray, caption: Element | str, colour: str = CONTOUR_COLOUR, *lines: Element
    ) -> Element:
        contours = [drawing.line(view, contour, colour) for contour in flow.contours_mm]
        (width_px,) = drawing.widths_px([view], (PICTURE_PX, PICTURE_PX))
        return drawing.framed(view, drawing.drawn(view, image, lines, contours), width_px, caption)

    whole, image, title = place_of(result, flow)
    close, limit_cm_s = CloseUp.of(result, flow), float(flow.peak_velocities_cm_s.max()) or 1
    opacity = velocity_opacity(close.brightness)[..., None]
    colours = drawing.coloured(0.5 + close.through_cm_s / (2 * limit_cm_s), drawing.SIGNED_COLOURS)
    velocity = opacity * colours + (1 - opacity) * drawing.NO_SIGNAL_GREY / 255
    centre_line = drawing.line(whole, vessel.centre_line_mm, CENTRE_LINE_COLOUR)
    return element(
        "div",
        figure(whole, image, capitalised(title), CONTOUR_COLOUR, centre_line),
        figure(close.view, close.brightness, f"{2 * close.view.half_size_mm[0]:.0f} mm wide"),
        figure(close.view, velocity, drawing.colour_bar(drawing.SIGNED_COLOURS, -limit_cm_s, limit_cm_s), "white"),
        class_="pictures",
    )
