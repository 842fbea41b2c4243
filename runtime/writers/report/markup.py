"""The page as a tree of elements. ElementTree escapes all text, so a user's text stays text."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

import numpy as np

Child = Element | str | None | Iterable["Child"]
TIMES = " \N{MULTIPLICATION SIGN} "
NO_NUMBER = "\N{EN DASH}"


def element(tag: str, *children: Child, **attributes: object) -> Element:
    """Make an element. In an attribute's name ``_`` stands for ``-``, and a final one is dropped, as in ``class_``."""
    made = Element(tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()})
    _append(made, children)
    return made


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + child
    elif isinstance(child, str):
        parent.text = (parent.text or "") + child
    elif child is not None:
        for each in child:
            _append(parent, each)


def as_html(elements: Iterable[Element | None]) -> str:
    return "\n".join(tostring(each, "unicode", method="html") for each in elements if each is not None)


def section(name: str, title: str, *children: Child) -> Element:
    return element("section", element("h2", title), children, id=name)


def aside(*children: Child) -> Element:
    """Make a paragraph that explains what stands next to it."""
    return element("p", children, class_="aside")


def badge(status: str) -> Element:
    return element("span", status, class_=f"badge {status.replace(' ', '-')}")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(phrase: str) -> str:
    return capitalised(phrase) + ("" if phrase.endswith((".", "?")) else ".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float, digits: int) -> str:
    return f"{value:z.{digits}f}".replace("-", "\N{MINUS SIGN}") if np.isfinite(value) else NO_NUMBER


def svg_points(points: np.ndarray) -> str:
    """Write ``points (n, 2)`` as a polyline takes them."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points.tolist())
