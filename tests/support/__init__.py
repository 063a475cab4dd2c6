"""What tests of real processes share."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(source, *args, env=None, timeout=120):
    """Runs a script to its end in a new interpreter."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def cli(*args, env=None, timeout=120):
    """Runs the `recorders` command."""
    return python("import recorders.__main__", *args, env=env, timeout=timeout)


def report(run_dir, *args):
    """What `recorders report --json` prints."""
    result = cli("report", run_dir, "--json", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def eventually(condition, seconds=60):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result
