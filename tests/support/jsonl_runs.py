"""Made-up runs as JSON Lines, and the commands run in this process."""

import json
import math
import random
from pathlib import Path

from click.testing import CliRunner

from recorders.cli import main
from tests.support.scripted import EPOCH_SECONDS

T0 = EPOCH_SECONDS
#: Markup for HTML, plotly and Rich, and an escape for a terminal.
NASTY = "</script><img src=x onerror=window.hacked=1><a href='x'>%{x}</a>[red]\x1b[2J é"


def line(seconds, event, step=None, **fields):
    numbered = {} if step is None else {"step": step}
    return {"time": T0 + seconds, "event": event, **numbered, **fields}


def steps(start, first, last, **fields):
    """One second each, each ending as the next starts."""
    return [
        line(start + step - first + edge, event, step, **fields)
        for step in range(first, last + 1)
        for edge, event in enumerate(("START_STEP", "END_STEP"))
    ]


def restarted(**fields):
    """Steps 1-100, killed, 30 s down, steps 81-120: 120 s productive, 20 s wasted, of 170 s."""
    return [
        line(0, "START_JOB", **fields),
        *steps(0, 1, 100),
        line(130, "START_JOB"),
        *steps(130, 81, 120),
        line(170, "END_JOB"),
    ]


def sectioned(count, timed=lambda step: True, *, start=0, first=1, loading=0.0, **sections):
    """Steps made of the given sections and 0.1 s more. Only `timed` steps record the sections.

    A section's length is seconds, or a function from the step to seconds.
    """
    lines = []
    now = start
    for step in range(first, first + count):
        if loading:
            lines += [line(now, "START_DATA_LOADING"), line(now + loading, "END_DATA_LOADING")]
            now += loading
        lines.append(line(now, "START_STEP", step))
        now += 0.05
        for name, length in sections.items():
            seconds = length(step) if callable(length) else length
            if seconds and timed(step):
                lines.append(line(now, "START_SECTION", name=name))
                lines.append(line(now + seconds, "END_SECTION", name=name))
            now += seconds
        now += 0.05
        lines.append(line(now, "END_STEP", step))
    return lines


def as_bytes(lines):
    return "".join(json.dumps(item) + "\n" for item in lines).encode()


def invoke(*args, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def imported(content, into="runs/job", *args, status=0):
    """Takes lines or bytes, and returns what the command printed."""
    Path("input").write_bytes(content if isinstance(content, bytes) else as_bytes(content))
    return invoke("import", "input", "--into", into, *args, status=status).output


def summary(run_dir="runs/job", *args):
    return json.loads(invoke("report", run_dir, "--json", *args).stdout)


def pretraining(ranks=16, total=6000, *, sections=False):
    """Fifteen hours with a crash, a preemption, a stalled loader and a slow rank."""
    chance = random.Random(7)
    hosts = [f"gpu-{rank // 4:02}" for rank in range(ranks)]
    lines, now, step = [], 0.0, 1

    def everyone(event, step=None, **fields):
        lines.extend(line(now, event, step, rank=rank, **fields) for rank in range(ranks))

    def phase(name, seconds):
        nonlocal now
        everyone(f"START_{name}")
        now += seconds
        everyone(f"END_{name}")

    metadata = {"model": "llama-7b", "stack": "torchtitan", "team": "pretraining"}
    for last, down in ((0.23, 640), (0.49, 1900), (0.72, 420), (1, 0)):
        for rank, host in enumerate(hosts):
            lines.append(line(now, "START_JOB", rank=rank, host=host, metadata=metadata))
        phase("ACCELERATOR_INIT", 45)
        if step > 1:
            phase("CHECKPOINT_RESTORE", 95)
        phase("COMPILATION", 170)
        first = step
        for step in range(first, int(last * total) + 1):
            phase("DATA_LOADING", 780 if step == int(0.35 * total) else chance.uniform(0.1, 0.3))
            everyone("START_STEP", step)
            owns = [chance.gauss(6, 0.06) + (chance.random() < 0.0004) * 4 for _ in hosts]
            owns[ranks * 2 // 3] *= 1.22 if 0.78 < step / total < 0.95 else 1
            for rank, own in enumerate(owns):
                edges = [(0, "forward", 0.31), (0.31, "backward", 0.96)] if sections else []
                for start, name, end in edges:
                    lines.append(line(now + own * start, "START_SECTION", rank=rank, name=name))
                    lines.append(line(now + own * end, "END_SECTION", rank=rank, name=name))
                lines.append(line(now + own, "START_SECTION", rank=rank, name="sync"))
            now += max(owns) + 0.2
            everyone("END_SECTION", name="sync")
            loss = 2 + 7 * math.exp(-((step / 250) ** 0.6)) + chance.gauss(0, 0.05)
            everyone("END_STEP", step, values={"loss": loss + 1.8 * (step == int(0.58 * total))})
            if step % (total // 12) == 0:
                phase("CHECKPOINT_SAVE", 75)
            if step % (total // 4) == 0:
                phase("EVALUATION", 260)
        if down:
            everyone("START_STEP", step + 1)
            now += 3
            if last == 0.49:
                everyone("EXIT", details={"signal": "SIGTERM"})
            else:
                error = {
                    "type": "OutOfMemoryError",
                    "message": "CUDA out of memory",
                    "traceback": 'Traceback (most recent call last):\n  File "train.py", line 88, '
                    "in step\n    loss.backward()\nOutOfMemoryError: CUDA out of memory",
                }
                lines.append(line(now, "FAILURE", rank=min(5, ranks - 1), details=error))
                now += 2
                lines.extend(line(now, "HEARTBEAT", rank=r) for r in range(ranks) if r != 5)
            now, step = now + down, step - step % (total // 12) + 1
    everyone("END_JOB")
    return lines
