"""Images, colour scales and upright frames for the page. Importing Matplotlib would cost more than the whole report."""

import base64
import io
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from flowinfer.runtime.writers.report.markup import Child, capitalised, element, number, svg_points
from flowinfer.runtime.writers.views import SlabView, View

Stops = tuple[tuple[int, int, int], ...]
"""A colour scale, as evenly spaced red, green and blue values."""
SPEED_COLOURS: Stops = ((60, 70, 220), (30, 165, 235), (70, 215, 130), (245, 225, 50), (250, 130, 30), (225, 30, 30))
SIGNED_COLOURS: Stops = ((120, 230, 255), (20, 80, 255), (0, 0, 0), (255, 40, 20), (255, 235, 120))
NO_SIGNAL_GREY = 48
ROW_SIZE_PX = (980, 430)
"""The width and the height that a row of views may fill."""
LARGEST_SIDE_PIXELS = 512
"""A larger image is shrunk to this, which bounds the page's size."""


def as_bytes(shares: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(shares).clip(0, 1) + 0.5).astype(np.uint8)


def coloured(shares: np.ndarray, stops: Stops) -> np.ndarray:
    """Return the colours ``(..., 3)``, from 0 to 1, at ``shares`` of a scale."""
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(shares, places, channel) for channel in np.transpose(stops)], -1) / 255


def css_colour(levels: Sequence[int] | np.ndarray) -> str:
    return "#" + bytes(list(levels)).hex()


def colour_bar(stops: Stops, low: float, high: float, name: str = "") -> Element:
    gradient = f"background:linear-gradient(to right,{','.join(map(css_colour, stops))})"
    digits = 0 if high >= 10 else 1
    ends = number(low, digits), f"{number(high, digits)} cm/s"
    return element("span", ends[0], element("i", style=gradient), ends[1], class_="scale", data_scale=name)


def data_url(image: Image.Image) -> str:
    image.thumbnail((LARGEST_SIDE_PIXELS, LARGEST_SIDE_PIXELS))
    file = io.BytesIO()
    image.save(file, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def drawn(view: View, image: np.ndarray, *overlays: Child) -> Element:
    """Draw a grey or coloured image with white at 1. Overlays are in mm right of the view's centre and above it."""
    rows, columns = image.shape[:2]
    right_mm, top_mm = view.half_size_mm
    if isinstance(view, SlabView):
        matrix = " ".join(f"{value:.6g}" for value in view.from_pixels[:2].T.flat)
        place = {"x": -0.5, "y": -0.5, "width": columns, "height": rows, "transform": f"matrix({matrix})"}
    else:
        place = {"x": -right_mm, "y": -top_mm, "width": 2 * right_mm, "height": 2 * top_mm}
    picture = element("image", href=data_url(Image.fromarray(as_bytes(image))), preserveAspectRatio="none", **place)
    upright = element("g", picture, overlays, transform="scale(1 -1)")
    return element("svg", upright, viewBox=f"{-right_mm:.2f} {-top_mm:.2f} {2 * right_mm:.2f} {2 * top_mm:.2f}")


def line(view: View, positions_mm: np.ndarray, colour: str) -> Element:
    return element("polyline", points=svg_points(view.project(positions_mm).T), stroke=colour, class_="outline")


def framed(view: View, content: Element, width_px: float, *caption: Child) -> Element:
    """Put the names of a view's sides on its picture, and a caption below it."""
    sides = zip(("left", "right", "bottom", "top"), view.sides(), strict=True)
    letters = [element("span", name, class_=f"side {side}") for side, name in sides if name]
    style = f"width:{width_px:.0f}px;aspect-ratio:{view.half_size_mm[0] / view.half_size_mm[1]:.4f}"
    frame = element("div", content, letters, class_="frame", style=style)
    return element("figure", frame, element("figcaption", caption or capitalised(view.name())))


def widths_px(views: Sequence[View], room_px: tuple[float, float] = ROW_SIZE_PX) -> list[float]:
    """Return the widths at which views fill a row, all on one scale."""
    widths_mm, heights_mm = 2 * np.transpose([view.half_size_mm for view in views])
    return (widths_mm * min(room_px[0] / widths_mm.sum(), room_px[1] / heights_mm.max())).tolist()
