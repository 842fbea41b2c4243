"""The section with three orthogonal views and a readout. Its script is ``viewer.html``."""

import json
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.grid import Grid
from flowinfer.runtime.writers.report import drawing
from flowinfer.runtime.writers.report.findings import Findings, frame_name
from flowinfer.runtime.writers.report.markup import TIMES, aside, capitalised, element, section
from flowinfer.runtime.writers.report.vessel_cards import MOST_CARDS
from flowinfer.runtime.writers.report.voxels import packed_voxels
from flowinfer.runtime.writers.views import FADED_BELOW, SlabView, component_labels, orthogonal_views

MAGNITUDE, SPEED = "magnitude", "speed"
"""What a view can show besides a velocity component, which is named by its number."""
BLOOD_GREY = 0.55


def viewer_section(result: Result, findings: Findings) -> Element:
    views, labels = orthogonal_views(result), component_labels(result)
    # A single slice is shown twice: as magnitude, and as what the user chooses.
    is_doubled = len(views) == 1 and bool(labels)
    views = views * 2 if is_doubled else views
    focus = _voxel_at(result, findings.focus_mm)
    voxels = packed_voxels(result, np.array(focus), findings.frame)
    data = voxels | {
        "views": [
            {
                "axis": view.axis,
                "fromPixels": view.from_pixels[:2].T.ravel().tolist(),
                "half": view.half_size_mm.tolist(),
            }
            for view in views
        ],
        "firstIsMagnitude": is_doubled,
        "affine": result.affine[:3].tolist(),
        "components": len(labels),
        "focus": focus,
        "frameNames": [capitalised(frame_name(result, frame)) for frame in range(len(result.times_ms))],
        "inferred": result.reading.inferred_frames,
        "limit": findings.limit_cm_s,
        "fadedBelow": FADED_BELOW,
        "noSignalGrey": drawing.NO_SIGNAL_GREY,
        "colours": {"speed": drawing.SPEED_COLOURS, "signed": drawing.SIGNED_COLOURS},
    }
    return section(
        "viewer",
        "Images",
        element("noscript", "These views need JavaScript."),
        _controls(result, findings, labels),
        element("div", _figures(views, voxels["shape"]), class_="views"),
        _readout(result, labels),
        aside(_explanation(result, voxels["strides"])),
        # It holds numbers, base64 and our own words, and no user's text.
        element("script", json.dumps(data), type="application/json", id="voxels"),
    )


def _voxel_at(result: Result, position_mm: np.ndarray) -> list[int]:
    voxel = Grid(result.affine, result.mask.shape).nearest_voxels(position_mm)
    return [int(index) for index in np.unravel_index(voxel, result.mask.shape)]


def _controls(result: Result, findings: Findings, labels: Sequence[str]) -> Element:
    layers = {SPEED: "Speed on magnitude"} if len(labels) == 3 else {}
    layers |= {str(number): f"Velocity {label}" for number, label in enumerate(labels)} | {MAGNITUDE: "Magnitude"}
    options = (element("option", name, value=layer) for layer, name in layers.items())
    slider = element(
        "input", id="frame", type="range", min=0, max=len(result.times_ms) - 1, value=findings.frame, aria_label="Frame"
    )
    jumps = [
        element("button", capitalised(vessel.name), type="button", data_voxel=_voxel_at(result, vessel.flow.centre_mm))
        for vessel in findings.vessels[:MOST_CARDS]
    ]
    return element(
        "div",
        element("select", options, id="layer", aria_label="What to show"),
        drawing.colour_bar(drawing.SPEED_COLOURS, 0, findings.limit_cm_s, "speed"),
        drawing.colour_bar(drawing.SIGNED_COLOURS, -findings.limit_cm_s, findings.limit_cm_s, "signed"),
        element(
            "span", element("button", "Play", id="play", type="button"), slider, element("output", id="frame-text")
        ),
        element("label", "Brightness ", _brightness_slider(result, findings)),
        element("span", "Go to", jumps) if jumps else None,
        class_="controls",
    )


def _brightness_slider(result: Result, findings: Findings) -> Element:
    """Its value counts doublings. It starts where blood is mid-grey, as fat near the coils may be far brighter."""
    blood = result.magnitude[findings.frame, *_voxel_at(result, findings.focus_mm)] / result.white_level()
    doublings = np.log2(max(1, BLOOD_GREY / blood)) if findings.vessels and blood else 0
    return element("input", id="brightness", type="range", min=0, max=3, step=0.1, value=f"{doublings:.1f}")


def _figures(views: Sequence[SlabView], shape: Sequence[int]) -> list[Element]:
    figures = []
    for view, width_px in zip(views, drawing.widths_px(views), strict=True):
        name, last = capitalised(view.name()), shape[view.axis] - 1
        slider = element("input", type="range", min=0, max=last, data_axis=view.axis, aria_label=f"Slice: {name}")
        figures.append(drawing.framed(view, element("canvas"), width_px, name, slider if last else None))
    return figures


def _readout(result: Result, labels: Sequence[str]) -> Element:
    position = "L, P, S (mm)" if result.is_placed else "Read, phase, slice (mm)"
    entries = {"position": position, "voxel": "Voxel x, y, z"}
    entries |= {f"velocity-{number}": f"{label} (cm/s)" for number, label in enumerate(labels)}
    if len(labels) == 3:
        entries["speed"] = "Speed (cm/s)"
    cells = (element("div", element("dt", label), element("dd", id=name)) for name, label in entries.items())
    return element("dl", cells, id="readout")


def _explanation(result: Result, strides: Sequence[int]) -> str:
    text = "Click or drag in a view to read a voxel."
    if len(result.velocity):
        text += " Velocity maps are grey where there is too little signal."
    if result.velocity_error_cm_s is not None:
        text += " ± is the voxel's standard error."
    if max(strides) > 1:
        text += f" To keep this file small, one voxel in {TIMES.join(map(str, strides[::-1]))} (x, y, z) is shown."
    return text
