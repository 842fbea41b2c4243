"""One upright picture of a result: magnitude and velocity where and when the flow is strongest."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.view_axes import draw_view
from flowinfer.runtime.writers.views import SlabView, component_labels, velocity_opacity

PANEL_WIDTH_IN = 3.4
PANEL_HEIGHTS_IN = (1.5, 7)
TITLES_IN, COLOUR_BAR_IN = 0.9, 1
NARROWEST_IN = 7
"""This leaves room for the title above a single panel."""
MOST_LISTED_FRAMES = 10


def write_picture(result: Result, folder: Path) -> None:
    picture(result).savefig(folder / "flow.png", dpi=110, metadata={"Software": "flowinfer"})


def picture(result: Result) -> Figure:
    view, (frame, partition) = SlabView.along(result, 0), result.strongest_flow()
    brightness = result.magnitude[frame, partition] / result.white_level()
    panels = 1 + len(result.velocity)
    height_in = float(np.clip(PANEL_WIDTH_IN * view.half_size_mm[1] / view.half_size_mm[0], *PANEL_HEIGHTS_IN))
    width_in = max(PANEL_WIDTH_IN * panels + COLOUR_BAR_IN, NARROWEST_IN)
    figure = Figure(figsize=(width_in, height_in + TITLES_IN), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    draw_view(axes[0], view, brightness, "magnitude", cmap="gray", vmin=0, vmax=1)
    limit = max(result.checks.peak_cm_s or 0, min(result.velocity_range_cm_s, default=0))
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "alpha": velocity_opacity(brightness)}
    for panel, label, component in zip(axes[1:], component_labels(result), result.velocity, strict=True):
        shown = draw_view(panel, view, component[frame, partition], f"velocity {label}", **colours)
    if panels > 1:
        figure.colorbar(shown, ax=axes[-1], label="cm/s", shrink=0.8)
    plane = view.name() if view.is_placed else "orientation not stated"
    about = f"frame {frame} ({result.times_ms[frame]:.0f} ms), z = {partition}, {plane}, R = {result.solution.rate:.1f}"
    figure.suptitle(f"{about}, {result.solution.model}", parse_math=False)
    if inferred := result.reading.inferred_frames:
        figure.supxlabel(_inferred_mark(frame, inferred), color="#b00020", fontweight="bold", fontsize=10)
    return figure


def _inferred_mark(shown: int, inferred: tuple[int, ...]) -> str:
    if shown in inferred:
        return "This frame is mostly inferred from its neighbours"
    listed = ", ".join(map(str, inferred[:MOST_LISTED_FRAMES])) + (", ..." if inferred[MOST_LISTED_FRAMES:] else "")
    return f"Other frames are mostly inferred: {listed}"
