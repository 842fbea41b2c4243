"""The top of the demo scan's report, as the README shows it:  python benchmarks/readme_picture.py

It needs Playwright and Chromium.
"""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from flowinfer.runtime import reconstruct, write_outputs
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Protocol

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
WIDTH_PX = 1190
MARGIN_PX = 6


def screenshot(report: Path) -> Image.Image:
    """Return the page down to the end of its pathlines."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH_PX, "height": 800})
        page.goto(report.as_uri())
        bottom_px = page.locator("#pathlines").evaluate("section => section.getBoundingClientRect().bottom")
        data = page.screenshot(
            full_page=True, clip={"x": 0, "y": 0, "width": WIDTH_PX, "height": bottom_px + MARGIN_PX}
        )
    return Image.open(io.BytesIO(data)).convert("RGB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_outputs(reconstruct(simulate_scan(Protocol())[0]), folder, "report")
        image = screenshot(Path(folder) / "report.html")
    # A palette makes the file a third as large.
    image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    print(f"{PICTURE}: {PICTURE.stat().st_size / 1000:.0f} kB")
