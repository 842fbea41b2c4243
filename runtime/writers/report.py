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
from matplotlib import colormaps
from PIL import Image

from flowinfer.runtime.data.corrections import BackgroundCorrection, Correction, Unwrapping
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.solve.residual import POOR_FIT
from flowinfer.runtime.writers.sampling_picture import sampling_picture

TEMPLATE = Path(__file__).with_name("report.html")
MAX_CINE_PIXELS = 4e7
"""Larger results show only every second, third, ... slice."""
TIMES = " \N{MULTIPLICATION SIGN} "
MAX_OFFSET_CM_S = 0.6
"""A smaller offset changes the cardiac output by under 5% (Gatehouse et al., JCMR 2010)."""
MAX_REJECTED_BEATS = 0.2
MAX_UNWRAPPED = 0.01
"""Above these shares, rejected heartbeats and unwrapped voxels need the reader's attention."""
SCALE_STEP_CM_S = 10
ANGIOGRAM_WHITE_PERCENTILE = 99.8
FADED_BELOW = 0.3
"""Below this share of the white magnitude the speed is faded, as the phase of dim voxels is noise."""
JPEG_BLOCK = 8
MAX_SHEET_HEIGHT = 16000
"""Browsers do not decode images that are much higher than this."""
CORRECTION_TITLES = {"maxwell": "Maxwell terms", "background": "Static offset", "unwrap": "Unwrapping"}

Row = tuple[str, str, bool]
"""A check's name, its finding, and whether that needs attention."""


def write_report(result: Result, folder: Path) -> None:
    frame, partition = result.strongest_flow()
    limit_cm_s = SCALE_STEP_CM_S * max(1, int(np.ceil((result.checks.peak_cm_s or 0) / SCALE_STEP_CM_S)))
    page = Template(TEMPLATE.read_text("utf-8")).substitute(
        summary=escape(_summary(result)),
        warnings="".join(
            f'<p class="warning" role="alert">{escape(_sentence(line))}</p>' for line in result.remarks.warnings
        ),
        notes="".join(f"<li>{escape(_sentence(line))}</li>" for line in result.remarks.notes),
        checks="".join(
            f'<tr class="{"look" if look else "fine"}"><th>{escape(name)}</th><td>{escape(text)}</td></tr>'
            for name, text, look in _checks(result)
        ),
        settings="".join(
            f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in _settings(result)
        ),
        figures="".join(_figures(result, frame, limit_cm_s)),
        cine=escape(json.dumps(_cine(result, frame, partition, limit_cm_s))),
    )
    (folder / "report.html").write_text(page, "utf-8", errors="replace")


def _settings(result: Result) -> Iterator[tuple[str, str]]:
    origins = result.provenance.setting_origins or {}
    for name, value in (result.provenance.settings | {"model_sha256": result.solution.model_sha256}).items():
        text = json.dumps(value, ensure_ascii=False)
        yield name, f"{text} ({origins[name]})" if name in origins else text


def _sentence(line: str) -> str:
    return f"{line[:1].upper()}{line[1:]}."


def _summary(result: Result) -> str:
    encodings, frames, *volume = result.images.shape
    paths = ("acquisitionSystemInformation/systemVendor", "acquisitionSystemInformation/systemModel")
    parts = [
        " ".join(map(result.header.text, paths)).strip()[:200] if result.header else "",
        result.series_name,
        f"{TIMES.join(map(str, volume[::-1]))} voxels of {TIMES.join(f'{size:.2f}' for size in result.voxel_mm)} mm",
        f"{frames} frames, {encodings} encodings, R = {result.solution.rate:.1f}",
        f"{result.solution.model} on {result.solution.engine}",
        f"flowinfer {result.provenance.flowinfer_version}",
    ]
    return " · ".join(filter(None, parts))


def _numbers(values: Any) -> str:
    return ", ".join(f"{value:.2f}" for value in values)


def _checks(result: Result) -> Iterator[Row]:
    solution, checks = result.solution, result.checks
    yield "Data residual", f"{solution.data_residual:.3f} of the samples' norm", solution.data_residual > POOR_FIT
    if solution.model_trained_on:
        finding = _sentence(solution.model_outside_range or "within the sampling that it was trained for")
        yield "Model", f"{finding} Trained on {solution.model_trained_on}.", bool(solution.model_outside_range)
    if beats := result.reading.heartbeats:
        text = f"{beats.median_ms:.0f} ± {beats.deviation_ms:.0f} ms; {beats.rejected} of {beats.count} rejected"
        yield "Heartbeats", text, beats.rejected > MAX_REJECTED_BEATS * beats.count
    if not len(result.velocity):
        return
    yield from map(_correction, result.corrections)
    if checks.peak_cm_s is not None and checks.peak_over_venc is not None:
        text = f"{checks.peak_cm_s:.0f} cm/s, {checks.peak_over_venc:.0%} of the VENC"
        yield "Fastest component", text, checks.peak_over_venc > 1
    if np.isfinite(result.velocity_noise_cm_s).all():
        text = f"{_numbers(result.velocity_noise_cm_s)} cm/s in a voxel; errors are higher in systole"
        yield "Velocity noise", text, False
    if found := checks.divergence:
        text = (
            f"Divergence {found.stated_per_s:.1f} /s as stated, and {found.best_other_per_s:.1f} /s with the "
            f"best other, {found.best_other}. A reversal of all three does not show: check that systolic flow "
            "in the descending aorta runs to the feet."
        )
        yield "Directions", text, found.is_suspect
    else:
        yield "Directions", "Not tested: it needs three directions, a 3D scan and enough flow.", False


def _correction(entry: Correction) -> Row:
    name = CORRECTION_TITLES.get(entry.name, entry.name)
    if entry.z is not None:
        name += f", z = {entry.z}"
    if not entry.applied:
        # Most headers state no Maxwell terms, so that is no cause for concern.
        return name, f"Not corrected: {entry.reason}.", entry.name != "maxwell"
    if isinstance(entry, BackgroundCorrection):
        text = (
            f"{_numbers(entry.before_cm_s)} cm/s before, {_numbers(entry.after_cm_s)} after: the median of "
            f"{entry.static_voxels:,} static voxels, with a fit of order {entry.order}"
        )
        return name, text, max(map(abs, entry.after_cm_s)) > MAX_OFFSET_CM_S
    if isinstance(entry, Unwrapping):
        return name, f"{entry.share:.3%} of the voxels with signal were unwrapped", entry.share > MAX_UNWRAPPED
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
            Image.fromarray(_bytes(angiogram / (np.percentile(angiogram, ANGIOGRAM_WHITE_PERCENTILE) or 1))),
            "PC-MRA, projected along z",
            aspect,
        )
        weight = np.minimum(result.magnitude[frame] / (FADED_BELOW * result.white_level()), 1) * result.mask
        speed = (np.linalg.norm(result.velocity[:, frame], axis=0) * weight).max(0) / limit_cm_s
        colours = colormaps["inferno"](speed, bytes=True)[..., :3]
        caption = (
            f"Highest speed along z at peak systole (frame {frame}); from black at 0 to yellow at {limit_cm_s} cm/s"
        )
        yield figure(Image.fromarray(colours), caption, aspect)
    if result.acquired:
        image, caption = sampling_picture(result.acquired.sampling)
        yield figure(image, caption, image.width / image.height)


def _aspect(result: Result) -> float:
    _, lines, readout = result.mask.shape
    return float(readout * result.voxel_mm[0] / (lines * result.voxel_mm[1]))


def _cine(result: Result, frame: int, partition: int, limit_cm_s: int) -> dict[str, Any]:
    """Make a grey JPEG for each slice, with a row of panels for each frame. The page colours the velocities."""
    _, partitions, lines, readout = result.magnitude.shape
    step = int(np.ceil(result.magnitude.size * (1 + len(result.velocity)) / MAX_CINE_PIXELS))
    shown, white = range(partition % step, partitions, step), result.white_level()
    sheets = []
    for z in shown:
        velocity = 0.5 + result.velocity[:, :, z] * (result.mask[z] / np.float32(2 * limit_cm_s))
        panels = _bytes(np.concatenate([result.magnitude[None, :, z] / white, velocity]))
        # Panels start on JPEG's blocks, so that none bleeds into the next.
        panels = np.pad(panels, [(0, 0), (0, 0), (0, -lines % JPEG_BLOCK), (0, -readout % JPEG_BLOCK)], "edge")
        per_sheet = MAX_SHEET_HEIGHT // panels.shape[2]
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
