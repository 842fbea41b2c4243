"""A picture of one measurement: where it lies, its contour on the anatomy, and its curve. All views stand upright."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.field import component_weights
from flowinfer.runtime.flow.grid import Grid, plane_axes, unit
from flowinfer.runtime.flow.quantities import Flow
from flowinfer.runtime.flow.vessels import Vessel

SIDES = (("R", "L"), ("A", "P"), ("F", "H"))
"""The letters at the low and the high end of each LPS axis."""
PIXELS = 160
"""Along the longer side of a view."""
CLOSE_UP_IN_RADII = 3
CONTOUR_COLOUR = "#ffb000"
CENTRE_LINE_COLOUR = "#00c8ff"
LONGEST_LINE = 170
MOST_WARNING_LINES = 4


@dataclass(frozen=True)
class View:
    """An upright rectangle in the patient."""

    centre_mm: np.ndarray
    axes: np.ndarray
    """``(2, 3)``, the LPS unit vectors that point right and up."""
    half_size_mm: np.ndarray
    """Half of the width and the height."""

    @classmethod
    def close_up(cls, flow: Flow) -> "View":
        radius_mm = max(np.linalg.norm(line - flow.centre_mm, axis=1).max() for line in flow.contours_mm)
        return cls(flow.centre_mm, plane_axes(flow.normal), np.full(2, CLOSE_UP_IN_RADII * radius_mm))

    @classmethod
    def whole(cls, grid: Grid, normal: np.ndarray) -> "View":
        """Return the view along ``normal`` that holds all the images."""
        corners_mm = grid.positions_mm(np.argwhere(np.ones((2, 2, 2))) * grid.shape - 0.5)
        axes = plane_axes(normal)
        return cls(corners_mm.mean(0), axes, np.ptp(corners_mm @ axes.T, axis=0) / 2)

    def positions_mm(self) -> np.ndarray:
        """Return the centres ``(rows, columns, 3)`` of its pixels, from the bottom left."""
        counts = np.ceil(PIXELS * self.half_size_mm / self.half_size_mm.max())
        ticks_mm = [half * ((2 * np.arange(n) + 1) / n - 1) for half, n in zip(self.half_size_mm, counts, strict=True)]
        return self.centre_mm + np.stack(np.meshgrid(*ticks_mm), -1) @ self.axes

    def project(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return ``(2, n)``: how far right of its centre and above it the ``positions_mm (n, 3)`` appear."""
        return self.axes @ (positions_mm - self.centre_mm).T

    def sides(self) -> tuple[str, str, str, str]:
        """Return the patient's sides at its left, right, bottom and top."""
        (left, right), (bottom, top) = (
            SIDES[np.abs(axis).argmax()][:: 1 if axis[np.abs(axis).argmax()] > 0 else -1] for axis in self.axes
        )
        return left, right, bottom, top


def write_vessel_picture(result: Result, vessel: Vessel, path: Path) -> None:
    flow, grid = vessel.flow, vessel.flow.region.grid
    lines = [line for warning in flow.warnings for line in textwrap.wrap(f"Warning: {warning}", LONGEST_LINE)]
    if len(lines) > MOST_WARNING_LINES:
        lines[MOST_WARNING_LINES - 1 :] = ["There are more warnings; the command and the table give them all."]
    figure = Figure(figsize=(14, 4.6))
    # Fixed margins take half the time of a layout engine.
    place, anatomy, velocity, curve = figure.subplots(
        1, 4, width_ratios=(1, 1, 1, 1.1), gridspec_kw={"left": 0.01, "right": 0.95, "top": 0.85, "bottom": 0.25}
    )
    figure.subplots_adjust(wspace=0.06)
    _draw_place(place, result, vessel)

    view, frame = View.close_up(flow), flow.peak_frame
    positions_mm = view.positions_mm()
    is_imaged = grid.contains(positions_mm)
    magnitude = grid.sample(result.magnitude[frame], positions_mm) * is_imaged
    white = np.percentile(magnitude[is_imaged], 99) or 1
    _draw_image(anatomy, view, flow, magnitude, "magnitude at peak flow", cmap="gray", vmin=0, vmax=white)
    weights = component_weights(result, flow.normal)
    assert weights is not None
    through = grid.sample(np.tensordot(weights, result.velocity[:, frame], 1), positions_mm)
    limit = flow.peak_velocities_cm_s.max() or 1
    # Phase is noise where there is no signal, so it fades out there.
    opacity = np.clip(5 * magnitude / white - 0.5, 0, 1)
    title = f"velocity; red is along the normal, up to {limit:.0f} cm/s"
    _draw_image(velocity, view, flow, through, title, cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=opacity)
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


def _draw_place(axes: Axes, result: Result, vessel: Vessel) -> None:
    """Draw a single slice whole, and a volume as the angiogram's maximum along the side from which it is widest."""
    flow, grid = vessel.flow, vessel.flow.region.grid
    edges_mm = grid.affine[:3, 2::-1].T
    if len(result.mask) == 1:
        axis, image, title = 0, result.magnitude[flow.peak_frame], "the slice"
    else:
        # A view along the vessel would hide where on it the plane stands.
        is_across = np.abs(edges_mm @ flow.normal) < 0.8 * np.linalg.norm(edges_mm, axis=1)
        axis = int(np.where(is_across, np.linalg.norm(edges_mm, axis=1) * grid.shape, np.inf).argmin())
        image, title = result.pcmra * result.mask, "angiogram and centre line"
    view = View.whole(grid, unit(edges_mm[axis]))
    projection = np.broadcast_to(image.max(axis, keepdims=True), grid.shape)
    positions_mm = view.positions_mm()
    shown = grid.sample(projection, positions_mm) * grid.contains(positions_mm)
    _draw_image(axes, view, flow, shown, title, cmap="gray", vmin=0, vmax=np.percentile(shown, 99) or 1)
    axes.plot(*view.project(vessel.centre_line_mm), color=CENTRE_LINE_COLOUR, linewidth=1.2)


def _draw_image(axes: Axes, view: View, flow: Flow, image: np.ndarray, title: str, **colours: Any) -> None:
    right_mm, top_mm = view.half_size_mm
    axes.imshow(image, origin="lower", extent=(-right_mm, right_mm, -top_mm, top_mm), **colours)
    axes.set(xticks=[], yticks=[], facecolor="0.25")
    axes.set_title(title, fontsize=9)
    axes.autoscale(False)
    for line in flow.contours_mm:
        axes.plot(*view.project(line), color=CONTOUR_COLOUR, linewidth=1.5)
    box = {"facecolor": "black", "alpha": 0.6, "pad": 1.5, "linewidth": 0}
    for side, (x, y) in zip(view.sides(), ((0.04, 0.5), (0.96, 0.5), (0.5, 0.04), (0.5, 0.96)), strict=True):
        axes.text(x, y, side, transform=axes.transAxes, color="white", ha="center", va="center", bbox=box)


def _draw_curve(axes: Axes, flow: Flow) -> None:
    has_times = len(flow.times_ms) > 1 and (np.diff(flow.times_ms) > 0).all()
    times = flow.times_ms if has_times else np.arange(len(flow.times_ms))
    axes.axhline(0, color="0.6", linewidth=0.8)
    axes.plot(times, flow.plane_flows_ml_s.T, color="0.75", linewidth=0.7)
    axes.plot(times, flow.flow_ml_s, marker="o", markersize=4)
    axes.set(xlabel="time after the trigger (ms)" if has_times else "frame", ylabel="flow (mL/s)")
    axes.set_title(f"planes: {len(flow.plane_flows_ml_s)}; conservation: {flow.conservation}", fontsize=9)
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
