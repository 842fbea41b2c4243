"""A picture of one measurement: where it lies, its contour on the anatomy, and its curve. All views stand upright."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.quantities import Flow
from flowinfer.runtime.flow.timing import time_axis
from flowinfer.runtime.flow.vessels import Vessel
from flowinfer.runtime.writers.view_axes import draw_view
from flowinfer.runtime.writers.views import (
    CENTRE_LINE_COLOUR,
    CONTOUR_COLOUR,
    CloseUp,
    View,
    place_of,
    velocity_opacity,
)

LONGEST_LINE = 170
MOST_WARNING_LINES = 4


def write_vessel_picture(result: Result, vessel: Vessel, path: Path) -> None:
    flow = vessel.flow
    lines = [line for warning in flow.warnings for line in textwrap.wrap(f"Warning: {warning}", LONGEST_LINE)]
    if len(lines) > MOST_WARNING_LINES:
        lines[MOST_WARNING_LINES - 1 :] = ["There are more warnings; the command and the table give them all."]
    figure = Figure(figsize=(14, 4.6))
    # Fixed margins take half the time of a layout engine.
    place, anatomy, velocity, curve = figure.subplots(
        1, 4, width_ratios=(1, 1, 1, 1.1), gridspec_kw={"left": 0.01, "right": 0.95, "top": 0.85, "bottom": 0.25}
    )
    figure.subplots_adjust(wspace=0.06)
    whole, image, title = place_of(result, flow)
    draw_view(place, whole, image, title, cmap="gray", vmin=0, vmax=1)
    place.plot(*whole.project(vessel.centre_line_mm), color=CENTRE_LINE_COLOUR, linewidth=1.2)
    close = CloseUp.of(result, flow)
    draw_view(anatomy, close.view, close.brightness, "magnitude at peak flow", cmap="gray", vmin=0, vmax=1)
    limit, opacity = flow.peak_velocities_cm_s.max() or 1, velocity_opacity(close.brightness)
    title = f"velocity; red is along the normal, up to {limit:.0f} cm/s"
    draw_view(velocity, close.view, close.through_cm_s, title, cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=opacity)
    for axes, view in ((place, whole), (anatomy, close.view), (velocity, close.view)):
        _draw_contours(axes, view, flow)
    _draw_curve(curve, flow)
    figure.suptitle(f"{vessel.name}: {describe(flow)}", parse_math=False)
    figure.text(0.01, 0.14, "\n".join(lines), color="#b00020", fontsize=9, va="top", parse_math=False)
    figure.savefig(path, dpi=90, format="png")


def describe(flow: Flow) -> str:
    """Return the main numbers as one line of text."""
    numbers, doubt = flow.summary(), flow.uncertainty

    def number(name: str, digits: int) -> str:
        text = f"{numbers[name]:.{digits}f}"
        return text if np.isnan(doubt[name]) else f"{text} +/- {doubt[name]:.{max(digits, 1)}f}"

    volumes = f"net {number('net_volume_ml', 1)} mL, regurgitant fraction {number('regurgitant_fraction', 2)}"
    if np.isnan(numbers["net_volume_ml"]):
        volumes = "no volumes"
    area = "" if np.isnan(numbers["area_cm2"]) else f", area {flow.area_cm2:.1f} cm2"
    return f"{volumes}, peak {number('peak_velocity_cm_s', 0)} cm/s{area}"


def _draw_contours(axes: Axes, view: View, flow: Flow) -> None:
    for line in flow.contours_mm:
        axes.plot(*view.project(line), color=CONTOUR_COLOUR, linewidth=1.5)


def _draw_curve(axes: Axes, flow: Flow) -> None:
    times, label = time_axis(flow.times_ms)
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.plot(times, flow.plane_flows_ml_s.T, color="0.75", linewidth=0.7)
    axes.plot(times, flow.flow_ml_s, marker="o", markersize=4)
    axes.set(xlabel=label, ylabel="flow (mL/s)")
    axes.set_title(f"planes: {len(flow.plane_flows_ml_s)}; conservation: {flow.conservation}", fontsize=9)
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
