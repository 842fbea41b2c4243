"""``report.html``: one page, with nothing to load, to see whether a result can be trusted."""

import base64
import io
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.solve.residual import POOR_FIT
from flowinfer.runtime.writers.sampling_picture import sampling_picture

TEMPLATE = Path(__file__).with_name("report.html")
MAX_CINE_PIXELS = 4e7
"""Larger results show only every second, third, ... slice."""
TIMES = " \N{MULTIPLICATION SIGN} "
MAX_OFFSET_CM_S = 0.6
HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])

Row = tuple[str, str, bool]
"""A check's name, its finding, and whether that needs attention."""


def write_report(result: Result, folder: Path) -> None:
    about, (frame, partition) = result.attributes, result.strongest_flow()
    limit_cm_s = max(10, int(np.ceil(about["checks"].get("peak_cm_s", 0) / 10) * 10))
    page = Template(TEMPLATE.read_text("utf-8")).substitute(
        summary=escape(_summary(result)),
        warnings="".join(
            f'<p class="warning" role="alert">{escape(_sentence(line))}</p>' for line in about["warnings"]
        ),
        notes="".join(f"<li>{escape(_sentence(line))}</li>" for line in about["notes"]),
        checks="".join(
            f'<tr class="{"look" if look else "fine"}"><th>{escape(name)}</th><td>{escape(text)}</td></tr>'
            for name, text, look in _checks(result)
        ),
        settings="".join(
            f"<tr><th>{escape(name)}</th><td>{escape(json.dumps(value, ensure_ascii=False))}</td></tr>"
            for name, value in (about["settings"] | {"model_sha256": about["model_sha256"]}).items()
        ),
        figures="".join(_figures(result, frame, limit_cm_s)),
        cine=escape(json.dumps(_cine(result, frame, partition, limit_cm_s))),
    )
    (folder / "report.html").write_text(page, "utf-8", errors="replace")


def _sentence(line: str) -> str:
    return f"{line[:1].upper()}{line[1:]}."


def _summary(result: Result) -> str:
    about, (encodings, frames, *volume) = result.attributes, result.images.shape
    paths = ("acquisitionSystemInformation/systemVendor", "acquisitionSystemInformation/systemModel")
    parts = [
        " ".join(map(result.header.text, paths)).strip()[:200] if result.header else "",
        result.series_name,
        f"{TIMES.join(map(str, volume[::-1]))} voxels of {TIMES.join(f'{size:.2f}' for size in result.voxel_mm)} mm",
        f"{frames} frames, {encodings} encodings, R = {about['rate']:.1f}",
        f"{about['model']} on {about['engine']}",
        f"flowinfer {about['flowinfer_version']}",
    ]
    return " · ".join(filter(None, parts))


def _numbers(values: Any) -> str:
    return ", ".join(f"{value:.2f}" for value in values)


def _checks(result: Result) -> Iterator[Row]:
    about, checks = result.attributes, result.attributes["checks"]
    yield "Data residual", f"{about['data_residual']:.3f} of the samples' norm", about["data_residual"] > POOR_FIT
    if trained_on := about["model_trained_on"]:
        outside = about["model_outside_range"]
        yield (
            "Model",
            f"{_sentence(outside or 'within the sampling that it was trained for')} Trained on {trained_on}.",
            bool(outside),
        )
    if beats := about.get("heartbeats"):
        text = "{median_ms:.0f} ± {deviation_ms:.0f} ms; {rejected} of {count} rejected".format(**beats)
        yield "Heartbeats", text, beats["rejected"] > 0.2 * beats["count"]
    if not len(result.velocity):
        return
    yield from map(_correction, about["corrections"])
    if "peak_cm_s" in checks:
        text = f"{checks['peak_cm_s']:.0f} cm/s, {checks['peak_over_venc']:.0%} of the VENC"
        yield "Fastest component", text, checks["peak_over_venc"] > 1
    if np.isfinite(result.velocity_noise_cm_s).all():
        yield (
            "Velocity noise",
            f"{_numbers(result.velocity_noise_cm_s)} cm/s in a voxel; errors are higher in systole",
            False,
        )
    if found := checks.get("divergence"):
        text = (
            f"Divergence {found['stated_per_s']:.1f} /s as stated, and {found['best_other_per_s']:.1f} /s with the "
            f"best other, {found['best_other']}. A reversal of all three does not show: check that systolic flow "
            "in the descending aorta runs to the feet."
        )
        yield "Directions", text, found["is_suspect"]
    else:
        yield "Directions", "Not tested: it needs three directions, a 3D scan and enough flow.", False


def _correction(entry: dict[str, Any]) -> Row:
    name = {"maxwell": "Maxwell terms", "background": "Static offset", "unwrap": "Unwrapping"}.get(
        entry["name"], entry["name"]
    )
    name += f", z = {entry['z']}" if "z" in entry else ""
    if not entry["applied"]:
        return name, f"Not corrected: {entry['reason']}.", entry["name"] != "maxwell"
    if entry["name"] == "background":
        text = (
            f"{_numbers(entry['before_cm_s'])} cm/s before, {_numbers(entry['after_cm_s'])} after: the median of "
            f"{entry['static_voxels']:,} static voxels, with a fit of order {entry['order']}"
        )
        return name, text, np.abs(entry["after_cm_s"]).max() > MAX_OFFSET_CM_S
    if entry["name"] == "unwrap":
        return name, f"{entry['share']:.3%} of the voxels with signal were unwrapped", entry["share"] > 0.01
    return name, "Corrected", False


def _bytes(shares: np.ndarray) -> np.ndarray:
    return (shares.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def _data_url(image: Image.Image, kind: str = "png") -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _figures(result: Result, frame: int, limit_cm_s: int) -> Iterator[str]:
    def figure(image: Image.Image, caption: str, aspect: float) -> str:
        picture = f'<img src="{_data_url(image)}" alt="{escape(caption)}" style="aspect-ratio:{aspect:.3f}">'
        return f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>"

    if len(result.velocity):
        aspect = _aspect(result)
        angiogram = (result.pcmra * result.mask).max(0)
        yield figure(
            Image.fromarray(_bytes(angiogram / (np.percentile(angiogram, 99.8) or 1))),
            "PC-MRA, projected along z",
            aspect,
        )
        # Faded by the magnitude, as the phase of dim voxels is noise.
        weight = np.minimum(result.magnitude[frame] / (0.3 * result.white_level()), 1) * result.mask
        speed = (np.linalg.norm(result.velocity[:, frame], axis=0) * weight).max(0) / limit_cm_s
        colours = np.stack([np.interp(speed, np.linspace(0, 1, len(HEAT)), part) for part in HEAT.T], -1)
        caption = (
            f"Highest speed along z at peak systole (frame {frame}); from black at 0 to yellow at {limit_cm_s} cm/s"
        )
        yield figure(Image.fromarray(colours.astype(np.uint8)), caption, aspect)
    if result.acquired:
        image, caption = sampling_picture(result.acquired.sampling)
        yield figure(image, caption, image.width / image.height)


def _aspect(result: Result) -> float:
    _, lines, readout = result.mask.shape
    return float(readout * result.voxel_mm[0] / (lines * result.voxel_mm[1]))


def _cine(result: Result, frame: int, partition: int, limit_cm_s: int) -> dict[str, Any]:
    """One grey JPEG for each slice, with a row of panels for each frame. The page colours the velocities."""
    _, partitions, lines, readout = result.magnitude.shape
    step = int(np.ceil(result.magnitude.size * (1 + len(result.velocity)) / MAX_CINE_PIXELS))
    shown, white = range(partition % step, partitions, step), result.white_level()
    sheets = []
    for z in shown:
        velocity = 0.5 + result.velocity[:, :, z] * (result.mask[z] / np.float32(2 * limit_cm_s))
        panels = _bytes(np.concatenate([result.magnitude[None, :, z] / white, velocity]))
        # Panels start on JPEG's blocks, so that none bleeds into the next.
        panels = np.pad(panels, [(0, 0), (0, 0), (0, -lines % 8), (0, -readout % 8)], "edge")
        per_sheet = 16000 // panels.shape[2]
        rows = panels.transpose(1, 2, 0, 3).reshape(-1, len(panels) * panels.shape[3])
        parts = np.split(rows, range(per_sheet * panels.shape[2], len(rows), per_sheet * panels.shape[2]))
        sheets.append([_data_url(Image.fromarray(part), "jpeg") for part in parts])
    return {
        "sheets": sheets,
        "framesPerSheet": per_sheet,
        "slices": list(shown),
        "slice": shown.index(partition),
        "frame": frame,
        "times": result.times_ms.round().tolist(),
        "size": [readout, lines],
        "aspect": _aspect(result),
        "limit": limit_cm_s,
        "panels": ["Magnitude", *(f"Velocity {name[:-1]}→{name[-1]}" for name in result.component_names())],
    }
