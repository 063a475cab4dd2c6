"""One `recorders watch DIR` on 200 live runs, with Prometheus's page being scraped."""

from __future__ import annotations

import gzip
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks import histories
from benchmarks.harness import Row
from recorders import Job
from recorders.analysis.timeline.header import Header
from recorders.config.schema import Config
from recorders.journal import file_names, format

RUNS = 200
RANKS = 4
#: The runs' ages are spread over one period of rollups, since a reader holds what follows the last.
YOUNGEST_SECONDS = 600
AGE_SPREAD_SECONDS = 300
MEASURED_SECONDS = 30
SCRAPE_SECONDS = 15
SILENCE_SECONDS = 32.0
#: The first run's ranks fall silent this long after the start.
DEATH_SECOND = 5
_MAX_SECONDS = 300


class _Cluster:
    """Journals of processes on other hosts. Each grows by one real frame a second."""

    def __init__(self, directory: Path, runs: int, ranks: int) -> None:
        seconds = YOUNGEST_SECONDS + AGE_SPREAD_SECONDS + _MAX_SECONDS
        self._frames = [
            histories.each_frame(
                histories.rank_seconds(0, seconds + 1, seed=rank, slowdown=1.0), is_leader=not rank
            )
            for rank in range(ranks)
        ]
        self._journals: list[tuple[Path, int, int, int]] = []
        self._written_seconds = 0
        self.began_epoch_s = time.time()
        for run in range(runs):
            age = YOUNGEST_SECONDS + run * AGE_SPREAD_SECONDS // runs
            run_dir = directory / f"team{run % 10}" / f"run{run}"
            run_dir.mkdir(parents=True)
            for rank in range(ranks):
                header = self._header(run, rank, ranks, age)
                path = run_dir / file_names.journal_name(header)
                history = b"".join(self._frames[rank][: age + 1])
                path.write_bytes(format.encode_header(header) + history)
                self._journals.append((path, run, rank, age))

    def grow(self) -> int:
        """Waits for the next second, appends the frames that are due, and returns the second."""
        time.sleep(max(0.0, self.began_epoch_s + self._written_seconds + 1 - time.time()))
        written = self._written_seconds
        self._written_seconds = now = int(time.time() - self.began_epoch_s)
        assert now < _MAX_SECONDS, "the watcher is far too slow"
        for path, run, rank, age in self._journals:
            until = min(now, DEATH_SECOND) if run == 0 else now
            with path.open("ab") as file:
                file.write(b"".join(self._frames[rank][age + written + 1 : age + until + 1]))
        return now

    def _header(self, run: int, rank: int, ranks: int, age: int) -> Header:
        offset_ns = round((self.began_epoch_s - age) * 1e9)
        job = Job(
            run=f"run{run}",
            rank=rank,
            world_size=ranks,
            local_rank=rank,
            leader=not rank,
            host=f"n{run}",
            metadata={"team": f"team{run % 10}", "model": "7b"},
        )
        return Header(
            id=file_names.new_id(offset_ns),
            job=job,
            offset_ns=offset_ns,
            clock=f"another boot/{job.host}",
            window_seconds=Config.window_seconds,
            silence_seconds=SILENCE_SECONDS,
            ring_dir=Config.ring_dir,
            flush_seconds=1.0,
        )


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def _scrape(log: str) -> str:
    """Asks for the page as Prometheus does."""
    found = re.search(r"serving (http://127\.0\.0\.1:\d+/metrics)", log)
    assert found, log
    headers = {"Accept-Encoding": "gzip", "Accept": "application/openmetrics-text;version=1.0.0"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(found[1], headers=headers), timeout=60) as answer:
        return gzip.decompress(answer.read()).decode()


def run(runs: int = RUNS, ranks: int = RANKS) -> Iterator[Row]:
    directory = Path("watched")
    log = Path("watched.log")
    cluster = _Cluster(directory, runs, ranks)
    command = [sys.executable, "-m", "recorders", "watch", str(directory)]
    command += ["--recorder-type=prometheus", "--recorder-spec=port=0"]
    noticed_second = None

    def grow() -> int:
        nonlocal noticed_second
        second = cluster.grow()
        assert watcher.poll() is None, log.read_text()
        if noticed_second is None and "run0: killed" in log.read_text():
            noticed_second = second
        return second

    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as watcher:
        try:
            while len(set(re.findall(r"run\d+:", log.read_text()))) < runs:
                grow()
            began_second = second = grow()
            began_cpu = _cpu_seconds(watcher.pid)
            next_scrape = began_second + SCRAPE_SECONDS // 2
            while second < began_second + MEASURED_SECONDS or noticed_second is None:
                second = grow()
                if second >= next_scrape:
                    next_scrape += SCRAPE_SECONDS
                    page = _scrape(log.read_text())
            share = (_cpu_seconds(watcher.pid) - began_cpu) / (second - began_second)
            peak_mb = _peak_mb(watcher.pid)
        finally:
            watcher.kill()
    assert page.count("\nrecorders_goodput_ratio{") == runs
    assert log.read_text().count(": killed") == 1, log.read_text()
    shutil.rmtree(directory)
    yield Row(
        f"`watch` on {runs} live runs of {ranks} ranks, scraped every {SCRAPE_SECONDS} s",
        f"{share:.1%} of a core, {peak_mb:.0f} MB",
        "20%, 300 MB",
        share < 0.2 and peak_mb < 300,
    )
    yield Row("its first reading of them all", f"{began_second} s, {began_cpu:.1f} s of CPU")
    delay_seconds = noticed_second - DEATH_SECOND - SILENCE_SECONDS
    yield Row("its delay in telling of a death, beyond the silence", f"{delay_seconds:.0f} s")
