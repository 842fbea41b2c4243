"""``report.html``: one page, with nothing to load, that says whether a result can be trusted and what flows in it."""

import json
from collections.abc import Sequence
from pathlib import Path
from string import Template
from xml.etree.ElementTree import Element

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.writers.faults import explanation
from flowinfer.runtime.writers.report.charts import Chart
from flowinfer.runtime.writers.report.checks import DOUBTFUL, FAIL, NOT_CHECKED, PASS, Check, all_checks, vessel_check
from flowinfer.runtime.writers.report.drawing import data_url
from flowinfer.runtime.writers.report.findings import Findings, vencs_cm_s
from flowinfer.runtime.writers.report.markup import TIMES, as_html, aside, badge, counted, element, section, sentence
from flowinfer.runtime.writers.report.pathline_views import pathline_section
from flowinfer.runtime.writers.report.vessel_cards import vessel_section
from flowinfer.runtime.writers.report.viewer import viewer_section
from flowinfer.runtime.writers.sampling_picture import sampling_picture

FOLDER = Path(__file__).parent
HEADLINES = {
    PASS: "Pass: no check found a problem",
    DOUBTFUL: "Doubtful: look at these points before you use the numbers",
    FAIL: "Fail: do not use the numbers as they are",
}
LONGEST_SCANNER_NAME = 200
BREATHING_SIZE_PX = (700, 190)
SAMPLING_SIZE_PX = (380, 190)


def write_report(result: Result, folder: Path) -> None:
    findings = Findings.of(result)
    checks = all_checks(result, findings)
    vessel_parts = []
    for name, draw in (
        ("Vessel pictures", lambda: vessel_section(result, findings, checks)),
        ("Pathlines", lambda: pathline_section(result, findings)),
    ):
        try:
            vessel_parts.append(draw())
        except Exception as error:  # Like the search for vessels, drawing them must not cost the result.
            checks.append(Check(name, DOUBTFUL, sentence(f"they could not be drawn: {explanation(error)}")))
    parts = [
        element("p", _summary(result), class_="summary"),
        _verdict(result, findings, checks),
        *vessel_parts,
        viewer_section(result, findings),
        _check_section(result, checks),
        _acquisition_section(result),
        _settings(result),
    ]
    template, viewer = ((FOLDER / name).read_text("utf-8") for name in ("page.html", "viewer.html"))
    page = Template(template).substitute(body=as_html(parts), viewer=viewer)
    (folder / "report.html").write_text(page, "utf-8", errors="replace")


def _summary(result: Result) -> str:
    encodings, frames, *volume = result.images.shape
    paths = ("acquisitionSystemInformation/systemVendor", "acquisitionSystemInformation/systemModel")
    vencs = dict.fromkeys(f"{value:.4g}" for value in vencs_cm_s(result))
    parts = [
        " ".join(map(result.header.text, paths)).strip()[:LONGEST_SCANNER_NAME] if result.header else "",
        result.series_name,
        f"{TIMES.join(map(str, volume[::-1]))} voxels of {TIMES.join(f'{size:.3g}' for size in result.voxel_mm)} mm",
        counted(frames, "frame"),
        counted(encodings, "encoding"),
        f"VENC {', '.join(vencs)} cm/s" if vencs else "no velocity",
        f"R = {result.solution.rate:.1f}",
        f"{result.solution.model} on {result.solution.engine}",
        f"flowinfer {result.provenance.flowinfer_version}",
    ]
    return " · ".join(filter(None, parts))


def _verdict(result: Result, findings: Findings, checks: Sequence[Check]) -> Element:
    """The verdict is that of the worst check. It lists what did not pass, and names what could not be checked."""
    troubles = [check for status in (FAIL, DOUBTFUL) for check in checks if check.status == status]
    status = troubles[0].status if troubles else PASS
    reasons = [
        element("li", element("b", f"{check.name}: "), " ".join(check.warnings) or check.why, class_=check.status)
        for check in troubles
    ]
    passed = sum(check.status == PASS for check in checks)
    others = sum(vessel_check(result, vessel).status != PASS for vessel in findings.vessels[len(findings.leading) :])
    trained_on = result.solution.model_trained_on
    unchecked = ", ".join(check.name for check in checks if check.status == NOT_CHECKED)
    return element(
        "section",
        element("h2", HEADLINES[status]),
        element("ul", reasons, role="alert") if reasons else None,
        element("p", f"Apart from this verdict, {counted(others, 'further vessel')} did not pass.") if others else None,
        aside(
            element("a", f"{passed} of {len(checks)} checks", href="#checks"),
            " passed.",
            f" Not checked: {unchecked}." if unchecked else None,
            f" The model was trained on {trained_on}." if trained_on else None,
        ),
        id="verdict",
        class_=status,
    )


def _check_section(result: Result, checks: Sequence[Check]) -> Element:
    rows = [
        element(
            "tr",
            element("th", check.name),
            element("td", badge(check.status)),
            element("td", " ".join([*check.warnings, check.why])),
        )
        for check in checks
    ]
    notes = [element("li", sentence(line)) for line in result.remarks.notes]
    return section("checks", "Checks", element("table", rows, class_="list"), element("ul", notes) if notes else None)


def _acquisition_section(result: Result) -> Element | None:
    figures = []
    if (breathing := result.reading.breathing) and breathing.depth:
        times_s, depth = np.array(breathing.times_s), np.array(breathing.depth)
        chart = Chart.round(times_s, depth, BREATHING_SIZE_PX)
        trace = chart.drawn("Time in the scan (s)", "Depth of breath", chart.curve(times_s, depth, "trace"))
        caption = f"Breathing in the {breathing.source}: 0 is the end of expiration, and 1 the usual inspiration."
        if breathing.period_s:
            caption += f" A breath lasts {breathing.period_s:.1f} s."
        figures.append(element("figure", trace, element("figcaption", caption), id="breathing"))
    if result.acquired:
        image, caption = sampling_picture(result.acquired.sampling)
        zoom = min(np.divide(SAMPLING_SIZE_PX, image.size))
        size = {"width": round(zoom * image.width), "height": max(1, round(zoom * image.height))}
        picture = element("img", src=data_url(image), alt=caption, **size)
        legend = element("figcaption", f"{caption}. White is acquired.")
        figures.append(element("figure", picture, legend, style=f"width:{SAMPLING_SIZE_PX[0]}px"))
    return section("acquisition", "Acquisition", element("div", figures, class_="row")) if figures else None


def _settings(result: Result) -> Element:
    record = result.provenance.as_plain()
    origins = record.pop("setting_origins", {})
    rows = []
    for name, value in (record.pop("settings") | record | {"model_sha256": result.solution.model_sha256}).items():
        text = json.dumps(value, ensure_ascii=False) + (f" ({origins[name]})" if name in origins else "")
        rows.append(element("tr", element("th", name), element("td", text)))
    return element("details", element("summary", "Settings and source"), element("table", rows, class_="list"))
