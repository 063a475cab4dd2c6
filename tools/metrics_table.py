"""Rewrites the table in docs/metrics.md from the catalogue: python tools/metrics_table.py"""

import re
from pathlib import Path

from recorders.metrics import CATALOGUE, STEP_SECONDS

PAGE = Path(__file__).parent.parent / "docs" / "metrics.md"


def with_current_table(page: str) -> str:
    rows = ["| Metric | Unit | Scope | Label | Meaning |", "|---|---|---|---|---|"]
    for metric in (*CATALOGUE, STEP_SECONDS):
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        cells = (f"`{metric.name}`", f"`{metric.unit}`", metric.scope, labels, metric.meaning)
        rows.append(f"| {' | '.join(cells)} |")
    page, found = re.subn(r"^\| Metric \|.*\n(\|.*\n)*", "\n".join(rows) + "\n", page, flags=re.M)
    if found != 1:
        raise SystemExit(f"{PAGE} must have one table whose first column is Metric.")
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
