"""Makes docs/images/report.png from a made-up run.

Usage: python -m tools.report_picture [RUN_DIR]. The run is kept in RUN_DIR, and used again from
there. Needs Chromium, its driver, Selenium and Pillow.
"""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.support.browser import chromium
from tests.support.jsonl_runs import as_bytes, invoke, pretraining

RATES = {
    "--price-per-accelerator-hour": 3,
    "--tokens-per-step": 2**20,
    "--flops-per-token": 42e9,
    "--peak-flops": 989e12,
}
PICTURE = Path(__file__).parent.parent / "docs/images/report.png"

with tempfile.TemporaryDirectory() as work:
    run = Path(sys.argv[1]) if sys.argv[1:] else Path(work, "llama-7b")
    page = Path(work, "report.html")
    if not run.exists():
        invoke("import", "-", "--into", run, input=as_bytes(pretraining(sections=True)))
    invoke("report", run, "--html", page, *(part for pair in RATES.items() for part in pair))
    with chromium() as browser:
        browser.open(page, 1280)
        # The picture ends below the chart of step times.
        height = browser.js("Math.round(charts[1].getBoundingClientRect().bottom) + 8")
        shot = Image.open(io.BytesIO(browser.screenshot(height)))
    shot.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(PICTURE, optimize=True)
