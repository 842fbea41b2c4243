"""The report in a real browser."""

import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from analytic_vessels import axial, chest, great_vessels, straight
from linear_flow import FRAME_MS, MODEL, NAME, true_velocity
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import from_images

from flowinfer.runtime import Geometry, read_result, reconstruct, write_outputs
from flowinfer.runtime.data.records import Breathing, Remarks
from flowinfer.runtime.writers.report import findings, pathline_views, voxels

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

TOWARDS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "H": (0, 0, 1), "F": (0, 0, -1)}
TUBE = straight((10, -20, 0), (0, 0, 1), 12, 70)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Open a result's or a folder's report. No page may raise an error, or ask for anything but itself."""
    page, events = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.on("pageerror", events.append)
    page.on("console", lambda message: message.type != "error" or events.append(message.text))
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))

    def show(result=None, folder=tmp_path):
        if result:
            write_outputs(result, folder, "h5,report")
        page.goto((folder / "report.html").as_uri())
        expect(page.locator("#voxel")).to_contain_text(",")
        assert events.pop(0) == page.url
        return page

    yield show
    assert (page.title(), events) == ("flowinfer report", [])
    page.close()


@pytest.fixture(scope="module")
def aorta():
    return replace(chest(great_vessels(regurgitation=0.3)[:1]), remarks=Remarks(), corrections=())


def numbers(locator):
    return np.array(re.findall(r"-?\d[\d.]*", locator.inner_text().replace("\N{MINUS SIGN}", "-")), float)


def click(page, view, right=0.5, down=0.5):
    """Click at these shares of a view's size, and return the position that is read out."""
    box = page.locator("canvas").nth(view).evaluate("c => (c.scrollIntoView(), c.getBoundingClientRect().toJSON())")
    page.mouse.click(box["x"] + right * box["width"], box["y"] + down * box["height"])
    return numbers(page.locator("#position"))


def pixels(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def colour(page, view, right, down):
    read = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data]"
    return page.locator("canvas").nth(view).evaluate(read, [right, down])[:3]


def test_an_oblique_slab_stands_upright_and_reads_the_true_velocity(folder, show):
    page = show(folder=folder)
    for view, frame in enumerate((1, 2, 2)):
        page.locator("#frame").fill(str(frame))
        expect(page.locator("#frame-text")).to_have_text(f"Frame {frame} ({FRAME_MS * frame} ms)")
        _, right, _, top = page.locator("#viewer .frame").nth(view).locator(".side").all_inner_texts()
        assert right + top in ("PH", "LH", "LA")
        start_mm = click(page, view, 0.35, 0.65)
        for letter, end in ((right, (0.7, 0.65)), (top, (0.35, 0.3))):
            end_mm = click(page, view, *end)
            assert (end_mm - start_mm) @ TOWARDS[letter] > 0.6 * np.linalg.norm(end_mm - start_mm)
        read_cm_s = numbers(page.locator("#readout"))[6:9]
        assert read_cm_s == pytest.approx(true_velocity(end_mm, FRAME_MS * frame), abs=0.62)
    page.get_by_role("button", name="Play").click()
    page.locator("#frame-text", has_text="Frame 0").wait_for()


def test_users_text_stays_text_and_the_patient_is_not_named(folder, show):
    page = show(folder=folder)
    expect(page.locator(".summary")).to_contain_text(MODEL)
    expect(page.get_by_role("alert")).to_contain_text("background phase was not corrected")
    expect(page.locator("#checks")).to_contain_text("were unwrapped")
    text = (folder / "report.html").read_text("utf-8")
    assert not [detail for detail in (NAME, "ID-4711", "1961-02-03", "1.2.826.0.1.4711") if detail in text]


def test_the_verdict_leads_and_the_aortas_follow_with_their_numbers(aorta, show):
    page = show(aorta)
    assert page.locator("h2").all_inner_texts()[:5] == [
        "Pass: no check found a problem",
        "Vessels",
        "Pathlines at peak systole",
        "Images",
        "Checks",
    ]
    assert page.locator(".card h3").all_inner_texts() == ["Ascending aorta", "Descending aorta"]
    for card in page.locator(".card").all():
        volume_ml, deviation_ml = numbers(card.locator("[data-number=net_volume_ml]"))
        assert volume_ml == pytest.approx(70, rel=0.04)
        assert 0 < deviation_ml < 5
        assert numbers(card.locator("[data-number=regurgitant_fraction]"))[0] == pytest.approx(0.3, abs=0.03)
        heights = card.locator(".chart circle").evaluate_all("dots => dots.map(dot => -dot.cy.baseVal.value)")
        assert np.corrcoef(heights, great_vessels(0.3)[0].wave)[0, 1] > 0.999
    for name, sign in (("Descending aorta", -1), ("Ascending aorta", 1)):
        page.get_by_role("button", name=name).click()
        assert sign * numbers(page.locator("#velocity-2"))[0] > 50


def test_no_vessel_passes_in_a_scan_that_fails(show):
    result = axial([TUBE, straight((-30, 20, 0), (0, 0, 1), 3.4, 8)])
    page = show(replace(result, solution=result.solution.changed(data_residual=0.9)))
    expect(page.locator("#verdict.fail")).to_contain_text("Fit to the data")
    expect(page.locator("#verdict")).to_contain_text("1 further vessel did not pass")
    assert page.locator(".card .badge").all_inner_texts() == ["fail", "fail"]


def test_pathlines_lie_on_the_angiogram_with_the_arch_on_top(aorta, show):
    page = show(aorta)
    sagittal = page.locator("#pathlines .frame").first
    assert sagittal.locator(".side").all_inner_texts() == list("APFH")
    with_lines = pixels(sagittal)
    sagittal.locator(".pathline").evaluate_all("paths => paths.forEach(path => path.remove())")
    is_line, is_lumen = np.ptp(with_lines, axis=-1) > 60, pixels(sagittal)[..., 0] > 25
    assert is_lumen[is_line].mean() > 0.97
    rows, columns = np.nonzero(is_line)
    height, width = is_line.shape
    # The arch is at the top, and only the descending aorta, at the back, reaches the bottom.
    assert rows.min() < 0.2 * height
    assert columns[rows > 0.9 * height].min() > 0.6 * width


def test_a_slice_shows_its_vessel_where_it_lies_with_the_error(show):
    result = axial([TUBE], lung_from_mm=40)
    error_cm_s = np.broadcast_to(np.arange(1, 13, dtype=np.float32)[:, None, None, None], result.velocity.shape)
    page = show(replace(result, velocity_error_cm_s=error_cm_s))
    assert (page.locator("canvas").count(), page.locator("#pathlines").count()) == (2, 0)
    # The slice reaches from 65 mm right to 63 mm left, and from 73 mm in front to 71 mm behind.
    vessel, mirrored = (79 / 128, 57 / 144), (49 / 128, 87 / 144)
    assert click(page, 1, *vessel) == pytest.approx([14, -16, 0])
    velocity_cm_s, read_error_cm_s = numbers(page.locator("#velocity-0"))
    assert velocity_cm_s == pytest.approx(result.velocity[0, 1, 0, 28, 39], abs=0.5)
    assert read_error_cm_s == pytest.approx(2, rel=0.07)
    click(page, 0, 0.95, 0.8)
    expect(page.locator("#velocity-0")).to_have_text("no signal")
    assert colour(page, 1, *vessel)[0] == 255
    assert max(colour(page, 1, *mirrored)) < 100


def test_breathing_bad_readouts_and_inferred_frames_are_shown(show):
    result, times_s = axial([TUBE], slices=3), np.arange(0, 60, 0.25)
    depth = np.sin(np.pi * times_s / 4) ** 4
    breathing = Breathing(source="navigator", compensated=True, times_s=times_s, depth=depth, period_s=4)
    reading = result.reading.changed(breathing=breathing, bad_readouts=7, inferred_frames=(5,))
    page = show(replace(result, reading=reading).warned("</script><b id=bold>$body"))
    expect(page.locator("#verdict")).to_contain_text(["Doubtful"])
    expect(page.get_by_role("alert")).to_contain_text("Frames: Mostly inferred")
    expect(page.get_by_role("alert")).to_contain_text("</script><b id=bold>$body")
    expect(page.locator("#checks tr", has_text="Readouts").first).to_contain_text(": 7, or")
    heights = page.locator("#breathing .trace").evaluate("line => [...line.points].map(point => -point.y)")
    assert np.corrcoef(heights, depth)[0, 1] > 0.999
    expect(page.locator(".card circle.inferred")).to_contain_text("frame 5")
    expect(page.locator("#pathlines")).to_contain_text("Pathlines need three velocity directions")
    expect(page.locator("#frame-text")).not_to_contain_text("inferred")
    page.locator("#frame").fill("5")
    expect(page.locator("#frame-text")).to_contain_text("mostly inferred")


@pytest.mark.parametrize("encodings", [1, 4], ids=["no velocity", "no flow"])
def test_a_scan_without_orientation_names_no_side_of_the_patient(encodings, show):
    scan = from_images(np.ones((encodings, 1, 4, 8, 6)), Geometry(axes=np.zeros((3, 3))))
    encoding = {"venc": "5cm/s", "directions": "read,phase,slice"} if encodings > 1 else {}
    page = show(reconstruct(scan, model="zero-filled", **encoding))
    expect(page.get_by_role("alert")).to_contain_text("Orientation")
    assert set(page.locator(".side").all_inner_texts()) == {"+read", "+phase", "+slice"}
    assert not re.search("agittal|oronal|xial|L, P, S|LPS|→", page.locator("body").inner_text())
    assert page.locator(".card").count() == 0


def test_a_large_result_is_thinned_and_still_reads_its_own_voxels(aorta, show, monkeypatch):
    monkeypatch.setattr(voxels, "MOST_PACKED_BYTES", 400_000)
    page = show(aorta)
    assert len(page.locator("#voxels").text_content()) < 420_000
    expect(page.locator("#viewer")).to_contain_text("one voxel in")
    for view in range(3):
        position_mm = click(page, view, 0.45, 0.4)
        x, y, z = numbers(page.locator("#voxel")).astype(int)
        assert position_mm == pytest.approx(aorta.affine[:3] @ (x, y, z, 1), abs=0.05)
        assert numbers(page.locator("#velocity-1"))[0] == pytest.approx(aorta.velocity[1, 1, z, y, x], abs=0.5)


@pytest.mark.parametrize(("module", "name"), [(findings, "find_vessels"), (pathline_views, "trace_pathlines")])
def test_a_fault_with_the_vessels_costs_neither_report_nor_result(module, name, aorta, show, monkeypatch, tmp_path):
    monkeypatch.setattr(module, name, lambda *_: [][0])
    page = show(aorta)
    expect(page.locator("#verdict.doubtful")).to_contain_text("an internal error occurred (IndexError)")
    np.testing.assert_array_equal(read_result(tmp_path / "flow.h5").velocity, aorta.velocity)
