"""`python -m benchmarks [GROUP...]` prints a Markdown table, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

GROUPS = (
    "calls",
    "startup",
    "memory",
    "loop",
    "reading",
    "caching",
    "compaction",
    "watching",
    "samplers",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)}; choose from {', '.join(GROUPS)}")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
    print("| measure | result | target | |\n|---|---|---|---|")
    missed = 0
    with tempfile.TemporaryDirectory(prefix="recorders-bench-") as scratch:
        # Everyone is timed with bytecode cached, as after `pip install`.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
        # Every report is a first one, unless a benchmark gives it a cache that can be written.
        os.environ["RECORDERS_CACHE_DIR"] = os.devnull
        os.chdir(scratch)
        for group in groups:
            for row in importlib.import_module(f"benchmarks.{group}").run():
                verdict = {True: "met", False: "MISSED", None: ""}[row.met]
                print(f"| {row.measure} | {row.result} | {row.target} | {verdict} |", flush=True)
                missed += row.met is False
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
