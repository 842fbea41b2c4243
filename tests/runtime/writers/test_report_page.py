import shutil

import pytest
from linear_flow import FRAME_MS, MODEL
from playwright.sync_api import expect, sync_playwright


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(folder):
    colour = "c => [...c.getContext('2d').getImageData(4, 6, 1, 1).data]"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        page.on("pageerror", events.append)
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.goto((folder / "report.html").as_uri())
        expect(page.locator(".summary")).to_contain_text(MODEL)
        expect(page.get_by_role("alert").last).to_contain_text("background phase was not corrected")
        expect(page.locator("#checks")).to_contain_text("were unwrapped")
        shown = []
        for frame in (1, 2):
            page.locator("#frame").fill(str(frame))
            expect(page.locator("#frame-text")).to_have_text(f"{frame} ({FRAME_MS * frame} ms)")
            shown.append([page.locator("canvas").nth(panel).evaluate(colour) for panel in (2, 3)])
        # Flow to the front is blue and flow to the head red, and both fade after systole.
        (front, head), (later_front, later_head) = shown
        assert front[2] > later_front[2] > later_front[0]
        assert head[0] > later_head[0] > later_head[2]
        page.locator("#slice").fill("1")
        expect(page.locator("#slice-text")).to_have_text("z = 1")
        page.get_by_role("button", name="Play").click()
        page.wait_for_function("document.getElementById('frame').value === '0'")
        assert (page.title(), events) == ("flowinfer report", [(folder / "report.html").as_uri()])
