"""Draw an upright view into Matplotlib's axes, whose unit is then the millimetre."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.transforms import Affine2D

from flowinfer.runtime.writers.views import SlabView, View

SIDE_PLACES = (
    (0.02, 0.5, "left", "center"),
    (0.98, 0.5, "right", "center"),
    (0.5, 0.02, "center", "bottom"),
    (0.5, 0.98, "center", "top"),
)


def draw_view(axes: Axes, view: View, image: np.ndarray, title: str, **colours: Any) -> AxesImage:
    """Draw a slab's slice or projection, or an image resampled at ``view.positions_mm()``, and name its sides."""
    right_mm, top_mm = view.half_size_mm
    if isinstance(view, SlabView):
        shown = axes.imshow(image, transform=Affine2D(view.from_pixels) + axes.transData, **colours)
    else:
        shown = axes.imshow(image, origin="lower", extent=(-right_mm, right_mm, -top_mm, top_mm), **colours)
    axes.set(xticks=[], yticks=[], facecolor="0.25", xlim=(-right_mm, right_mm), ylim=(-top_mm, top_mm), aspect=1)
    axes.set_title(title, fontsize=9)
    box = {"facecolor": "black", "alpha": 0.6, "pad": 1.5, "linewidth": 0}
    for side, (x, y, across, down) in zip(view.sides(), SIDE_PLACES, strict=True):
        axes.text(x, y, side, transform=axes.transAxes, color="white", ha=across, va=down, bbox=box)
    return shown
