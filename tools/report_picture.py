"""Makes docs/images/report.png from a made-up run. Usage: python -m tools.report_picture

Needs Chromium and Pillow.
"""

import subprocess
import tempfile
from pathlib import Path

from PIL import Image

from tests.support.jsonl_runs import as_bytes, invoke, pretraining

RATES = {
    "--price-per-accelerator-hour": 3,
    "--tokens-per-step": 2**20,
    "--flops-per-token": 42e9,
    "--peak-flops": 989e12,
}

with tempfile.TemporaryDirectory() as work:
    run, page, shot = (Path(work, name) for name in ("llama-7b", "report.html", "report.png"))
    invoke("import", "-", "--into", run, input=as_bytes(pretraining()))
    invoke("report", run, "--html", page, *(part for pair in RATES.items() for part in pair))
    chromium = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    picture = ["--window-size=1200,1475", f"--screenshot={shot}", f"--user-data-dir={work}/profile"]
    subprocess.run([*chromium, *offline, *picture, page.as_uri()], check=True)
    small = Image.open(shot).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT)
    small.save(Path(__file__).parent.parent / "docs/images/report.png", optimize=True)
