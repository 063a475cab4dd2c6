"""What the benchmarks share: fresh processes, the floor, and a backend in another process."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


class Usage(NamedTuple):
    output: str
    seconds: float
    peak_mb: float


buf: list[tuple[object, int, int]] = []


def floor(event: object, step: int) -> None:
    """The least that any recorder could do."""
    buf.append((event, time.time_ns(), step))


def floor_seconds(calls: int) -> float:
    """Returns the CPU time of that many calls of the floor, which tells the machine's speed now."""
    started = time.thread_time()
    for step in range(calls):
        floor(None, step)
    buf.clear()
    return time.thread_time() - started


def wait_until_idle(pause_seconds: float = 0.02) -> None:
    """Sleeps until the other threads have used next to no CPU time during one pause."""
    while True:
        before = background_seconds()
        time.sleep(pause_seconds)
        if background_seconds() - before < pause_seconds / 100:
            return


def background_seconds() -> float:
    """The CPU time of all threads but this one."""
    return time.process_time() - time.thread_time()


def memory_mb(field: str) -> float:
    """`VmRSS` is this process's resident memory, and `VmHWM` its peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def python(source: str, *args: object, wrapper: tuple[str, ...] = ()) -> Usage:
    """Runs the source in a new interpreter."""
    # Not `ru_maxrss`, which starts from the size of the parent.
    peak = (
        "import atexit, sys\n"
        "atexit.register(lambda: print([line.split()[1] for line in open('/proc/self/status')"
        " if line.startswith('VmHWM')][0]))\n"
    )
    command = [*wrapper, sys.executable, "-c", peak + source, *map(str, args)]
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            errors.seek(0)
            raise RuntimeError(f"{source!r} failed:\n{errors.read()}")
    output, _, kilobytes = done.stdout.rstrip().rpartition("\n")
    return Usage(output, seconds, int(kilobytes) / 1024)


def isolated(function: Callable[..., Any], *args: Any, wrapper: tuple[str, ...] = ()) -> Any:
    """Calls a function in a new interpreter. Its arguments and result are JSON values."""
    source = (
        f"import json\nfrom {function.__module__} import {function.__name__} as function\n"
        "print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    return json.loads(python(source, json.dumps(args), wrapper=wrapper).output.splitlines()[-1])


@contextlib.contextmanager
def gcp_config() -> Iterator[dict[str, Any]]:
    """Keys for `initialize` that send to an emulator, whose CPU time is then not ours."""
    source = (
        "import sys\nfrom recorders.testing import CloudMonitoringEmulator\n"
        "with CloudMonitoringEmulator() as emulator:\n"
        "    print(emulator.address, flush=True)\n"
        "    sys.stdin.read()\n"
        "    print(len(emulator.series()))"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", source], stdin=pipe, stdout=pipe) as server:
        assert server.stdout
        address = server.stdout.readline().decode().strip()
        yield {"recorder_type": "gcp:gcp", "recorder_spec": {"emulator": address}}
        assert int(server.communicate()[0]), "nothing reached the emulator"
