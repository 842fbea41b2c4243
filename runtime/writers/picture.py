"""One picture of a result: magnitude and velocity where and when the flow is strongest."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from flowinfer.runtime.data.result import Result

PANEL_WIDTH_IN = 3.4
PANEL_HEIGHTS_IN = (1.5, 7)
TITLES_IN, COLOUR_BAR_IN = 1.4, 1
FADED_BELOW = 0.1
"""Velocity is hidden below this share of the white magnitude, and fully shown from twice that."""


def write_picture(result: Result, folder: Path) -> None:
    white, (frame, partition) = result.white_level(), result.strongest_flow()
    magnitude = result.magnitude[frame, partition] / white
    aspect = float(result.voxel_mm[1] / result.voxel_mm[0])
    panels = 1 + len(result.velocity)
    height_in = (
        np.clip(PANEL_WIDTH_IN * aspect * magnitude.shape[0] / magnitude.shape[1], *PANEL_HEIGHTS_IN) + TITLES_IN
    )
    figure = Figure(figsize=(PANEL_WIDTH_IN * panels + COLOUR_BAR_IN, float(height_in)), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    axes[0].imshow(magnitude, cmap="gray", vmin=0, vmax=1, aspect=aspect)
    axes[0].set(title="magnitude", xlabel="read", ylabel="phase")
    # Phase is noise where there is no signal, so it fades out there.
    opacity = np.clip(magnitude / FADED_BELOW - 1, 0, 1)
    limit = max(result.checks.peak_cm_s or 0, min(result.velocity_range_cm_s, default=0))
    for panel, name, component in zip(axes[1:], result.component_names(), result.velocity, strict=True):
        shown = panel.imshow(
            component[frame, partition], cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=opacity, aspect=aspect
        )
        panel.set(title=f"velocity {name[:-1]}\N{RIGHTWARDS ARROW}{name[-1]}", facecolor="0.25")
    if panels > 1:
        figure.colorbar(shown, ax=axes[-1], label="cm/s", shrink=0.8)
    for panel in axes:
        panel.set(xticks=[], yticks=[])
    about = f"frame {frame} ({result.times_ms[frame]:.0f} ms), z = {partition}, R = {result.solution.rate:.1f}"
    figure.suptitle(f"{about}, {result.solution.model}", parse_math=False)
    figure.savefig(folder / "flow.png", dpi=110)
