"""`recorders demo`: a real job, killed and resumed, reporting to an emulated Cloud Monitoring."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import recorders
from recorders._text import printable
from recorders.registry import check_extra, importing_sdk
from recorders.report.terminal import print_report

if TYPE_CHECKING:
    from recorders.testing.cloud_monitoring import CloudMonitoringEmulator, StoredSeries

_CHECKPOINTS = 5
#: Between the second checkpoint and the third, so that some work is lost.
_KILL_SHARE = 0.48


@click.command()
@click.option(
    "--dir",
    "keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the run in this directory, to try other commands on it.",
)
@click.option(
    "--steps", type=click.IntRange(min=100), default=1500, show_default=True, help="Steps to train."
)
def command(keep: Path | None, steps: int) -> None:
    """Train a small model, kill it, resume it, and show what was measured.

    Nothing leaves this machine. Exits with status 1 if the emulator refused a write or holds other
    totals than the journal.
    """
    check_extra("gcp")
    with importing_sdk("gcp"):
        from recorders.testing.cloud_monitoring import CloudMonitoringEmulator

    console = Console(highlight=False, markup=False)
    with tempfile.TemporaryDirectory(prefix="recorders-demo-") as work:
        run = time.strftime("demo-%Y%m%d-%H%M%S") if keep else "demo"
        run_dir = (keep or Path(work)) / run
        try:
            run_dir.mkdir(parents=True)
        except OSError as error:
            message = f"{printable(run_dir)} cannot be created: {error.strerror}. Choose another."
            raise click.BadParameter(message, param_hint="--dir") from None
        with CloudMonitoringEmulator() as emulator:
            console.print(f"A Cloud Monitoring emulator is listening on {emulator.address}.")
            config = {
                "steps": steps,
                "checkpoint": str(Path(work, "checkpoint.npz")),
                "checkpoint_every": steps // _CHECKPOINTS,
                "recorder_type": "gcp:gcp",
                "recorder_spec": {"emulator": emulator.address},
                "run": run,
                "dir": str(run_dir.parent),
                "metadata": {"stack": "numpy", "model": "spirals"},
            }
            path = Path(work, "config.json")
            path.write_text(json.dumps(config))
            console.print("Training a NumPy network whose config says recorder_type: gcp:gcp.")
            _train(path, steps, console, kill_at=int(steps * _KILL_SHARE))
            _train(path, steps, console, kill_at=None)
        summary = recorders.summarize(run_dir)
    console.print()
    print_report(summary, console)
    console.print()
    _print_series(emulator, console)
    _check(emulator, summary, console)
    if keep:
        console.print(f"The run is kept in {printable(run_dir)}.", soft_wrap=True)


def _train(config: Path, steps: int, console: Console, *, kill_at: int | None) -> None:
    """Runs one attempt, in a process of its own."""
    # The user's own settings could send the demo's numbers to a real backend.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RECORDERS_") or name == "RECORDERS_RING_DIR"
    }
    # With a model this small, more threads only make step times erratic.
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    arguments = [sys.executable, "-m", "recorders.cli.demo.trainer", str(config)]
    lines: list[dict[str, Any]] = []
    with (
        subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as trainer,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        bar = progress.add_task("Starting", total=steps)
        try:
            for line in trainer.stdout or ():
                lines.append(now := json.loads(line))
                progress.update(bar, completed=now["step"], description=f"loss {now['loss']:.3f}")
                if now["step"] == kill_at:
                    trainer.kill()
        except BaseException:
            trainer.kill()
            raise
    if trainer.returncode != (-signal.SIGKILL if kill_at else 0):
        raise click.ClickException(f"The trainer ended with status {trainer.returncode}.")
    first, last = lines[0], lines[-1]
    console.print(
        f"  {'Started' if first['step'] == 1 else 'Resumed from the checkpoint'} at step "
        f"{first['step']}, loss {first['loss']:.3f}; "
        f"{'killed with SIGKILL after' if kill_at else 'finished'} step {last['step']}, "
        f"loss {last['loss']:.3f}.",
        soft_wrap=True,
    )


def _print_series(emulator: CloudMonitoringEmulator, console: Console) -> None:
    """One row a metric; `badput_time` and the loop's values get one for each series."""
    by_type: dict[str, list[StoredSeries]] = {}
    for series in sorted(emulator.series(), key=lambda series: series.type):
        by_type.setdefault(series.type, []).append(series)
    table = Table(box=None, pad_edge=False)
    table.add_column("Accepted by the emulator", overflow="fold")
    for heading in ("Series", "Points", "Last value"):
        table.add_column(heading, justify="right")
    shown_prefix = ""
    for kind, found in by_type.items():
        prefix, _, name = kind.rpartition("/")
        if prefix != shown_prefix:
            table.add_row(f"{prefix}/", style="bold")
            shown_prefix = prefix
        points = sum(len(series.points) for series in found)
        table.add_row(f"  {name}", str(len(found)), str(points), _last_value(found))
        if name in ("badput_time", "value"):
            for series in sorted(found, key=lambda series: -series.value):
                label = series.labels.get("badput_source") or series.labels["name"]
                if series.value:
                    table.add_row(f"    {label}", "", "", _last_value([series]), style="dim")
    console.print(table)


def _last_value(found: list[StoredSeries]) -> str:
    """The value that all these series have, if they agree."""
    if found[0].value_type == "DISTRIBUTION":
        return f"{found[0].value.count} steps"
    texts = {f"{s.value:.5g}" if s.value_type == "DOUBLE" else str(s.value).lower() for s in found}
    return texts.pop() if len(texts) == 1 else ""


def _check(emulator: CloudMonitoringEmulator, summary: recorders.Summary, console: Console) -> None:
    if refusals := emulator.refusals:
        raise click.ClickException(f"{len(refusals)} writes were refused. The first: {refusals[0]}")
    good = emulator.latest("goodput_time")
    if good is None:
        raise click.ClickException("The run's totals never reached the emulator.")
    goodput = good / (good + sum(series.value for series in emulator.series("badput_time")))
    if not math.isclose(goodput, summary.goodput, abs_tol=0.001):
        raise click.ClickException(
            f"The emulator's goodput is {goodput:.2%}, but the journal's is {summary.goodput:.2%}."
        )
    stored = emulator.series()
    console.print(
        f"\n{sum(len(series.points) for series in stored)} points in {len(stored)} series were "
        "accepted, and no write was refused.\n"
        f"From them, Google's dashboard would compute a goodput of {goodput:.1%}, as above.",
        soft_wrap=True,
    )
