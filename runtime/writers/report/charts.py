"""Line charts as SVG."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from flowinfer.runtime.writers.report.markup import Child, element, number, svg_points

LEFT_PX, RIGHT_PX, TOP_PX, BOTTOM_PX = 44, 14, 22, 36
"""The margins round the plotted area."""
MOST_INTERVALS = 6
MOST_POINTS = 4000
"""A longer curve is thinned, which bounds the page's size."""


def round_ticks(low: float, high: float) -> np.ndarray:
    """Return ticks that reach round ``low`` and ``high``, in steps of 1, 2 or 5 times a power of ten."""
    high = high if high > low else low + 1
    least_step = (high - low) / MOST_INTERVALS
    steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least_step))
    step = steps[steps >= least_step][0]
    return step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)


@dataclass(frozen=True)
class Chart:
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    size_px: tuple[int, int]

    @classmethod
    def round(cls, x: np.ndarray, y: np.ndarray, size_px: tuple[int, int]) -> "Chart":
        """Return a chart that holds these values and the origin, with a little room above and below."""
        low, high = min(0.0, float(y.min())), max(0.0, float(y.max()))
        room = 0.06 * (high - low) or 1
        return cls((min(0.0, float(x.min())), float(x.max()) or 1), (low - room, high + room), size_px)

    def x_px(self, x: np.ndarray | float) -> np.ndarray | np.float64:
        return np.interp(x, self.x_range, (LEFT_PX, self.size_px[0] - RIGHT_PX)).round(1)

    def y_px(self, y: np.ndarray | float) -> np.ndarray | np.float64:
        return np.interp(y, self.y_range, (self.size_px[1] - BOTTOM_PX, TOP_PX)).round(1)

    def curve(self, x: np.ndarray, y: np.ndarray, style: str) -> Element:
        points = np.transpose([self.x_px(x), self.y_px(y)])[:: 1 + len(x) // MOST_POINTS]
        return element("polyline", points=svg_points(points), class_=style)

    def dot(self, x: float, y: float, style: str, hint: str) -> Element:
        return element("circle", element("title", hint), cx=self.x_px(x), cy=self.y_px(y), r=3, class_=style)

    def band(self, start: float, end: float, style: str) -> Element:
        left, right = self.x_px(start), self.x_px(end)
        height = self.size_px[1] - BOTTOM_PX - TOP_PX
        return element("rect", x=left, y=TOP_PX, width=f"{right - left:.1f}", height=height, class_=style)

    def drawn(self, x_label: str, y_label: str, *marks: Child) -> Element:
        width, height = self.size_px
        parts = [
            element("text", y_label, x=4, y=12),
            element("text", x_label, x=(LEFT_PX + width - RIGHT_PX) / 2, y=height - 4, text_anchor="middle"),
        ]
        for tick, label in _labelled_ticks(*self.y_range):
            y = self.y_px(tick)
            parts.append(element("path", d=f"M{LEFT_PX} {y}H{width - RIGHT_PX}", class_="rule" if tick else "zero"))
            parts.append(element("text", label, x=LEFT_PX - 6, y=y, dy=4, text_anchor="end"))
        for tick, label in _labelled_ticks(*self.x_range):
            x = self.x_px(tick)
            parts.append(element("path", d=f"M{x} {TOP_PX}V{height - BOTTOM_PX}", class_="rule"))
            parts.append(element("text", label, x=x, y=height - BOTTOM_PX + 14, text_anchor="middle"))
        size = {"viewBox": f"0 0 {width} {height}", "width": width}
        return element("svg", parts, marks, class_="chart", role="img", aria_label=f"{y_label} over {x_label}", **size)


def _labelled_ticks(low: float, high: float) -> list[tuple[float, str]]:
    ticks = round_ticks(low, high)
    digits = max(0, -int(np.floor(np.log10(1.5 * (ticks[1] - ticks[0])))))
    return [(tick, number(tick, digits)) for tick in ticks if low <= tick <= high]
