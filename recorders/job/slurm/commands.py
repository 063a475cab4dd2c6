"""Asks Slurm about one job, within a time limit. Never called from a training process."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from dataclasses import dataclass

from recorders._text import printable
from recorders.job.slurm.parse import UNKNOWN_JOB, Record, SlurmError, parse_jobs

_ADDRESS = re.compile(r"slurm://(?:[^/]*/)??([0-9]{1,10})(?:_([0-9]{1,10}|\*)|\+([0-9]{1,3}))?/?")
_OPTIONS = {"squeue": "--states=all", "sacct": "--duplicates"}


class SlurmTimeoutError(SlurmError):
    """A command did not answer in time."""


@dataclass(frozen=True)
class Address:
    """A job, one of its array tasks, all of them (`whole_array`), or one of its components."""

    job_id: int
    task: int | None = None
    component: int | None = None
    whole_array: bool = False

    @classmethod
    def parse(cls, text: str) -> Address:
        """Also takes a bare id, and TorchX's `slurm://SESSION/ID`."""
        text = str(text).strip()
        found = _ADDRESS.fullmatch(text.lower() if "://" in text else f"slurm://{text}")
        if not found or not 0 < int(found[1]) < 2**32:
            raise SlurmError(
                f"'{printable(text[:80])}' is not a Slurm job. Write slurm://1234 for a job, "
                "slurm://1234_5 for an array task, slurm://1234_* for a whole array, or "
                "slurm://1234+1 for one component of a heterogeneous job."
            )
        task = None if found[2] in (None, "*") else int(found[2])
        return cls(int(found[1]), task, int(found[3]) if found[3] else None, found[2] == "*")

    def __str__(self) -> str:
        if self.component is not None:
            return f"{self.job_id}+{self.component}"
        task = "*" if self.whole_array else self.task
        return str(self.job_id) if task is None else f"{self.job_id}_{task}"

    def select(self, records: list[Record]) -> list[Record]:
        """This job's records. Slurm 22.05 lists every job, whatever it is asked."""
        array = [record for record in records if record.array_job_id == self.job_id]
        parts = [record for record in records if record.het_job_id == self.job_id]
        if self.component is not None:
            return [record for record in parts if record.het_offset == self.component]
        if self.task is not None:
            own = [record for record in array if record.array_task_id == self.task]
            return own or [record for record in array if _waits_in(record, self.task)]
        own = [record for record in records if record.job_id == self.job_id]
        # One task keeps the array's id as its own. From then on the plain id means that task.
        if self.whole_array or (array and all(record.array_task_id is None for record in own)):
            return array
        return parts or own


def ask(command: str, address: Address, timeout_seconds: float) -> list[Record]:
    """What `squeue` or `sacct` has on the job: nothing, if it does not know the id.

    Raises:
        SlurmError: The command is missing, fails or hangs.
    """
    # Without the task, sacct would read the records of the whole array.
    job = address if command == "sacct" and address.task is not None else address.job_id
    status, output, errors = _run(
        [command, "--json", _OPTIONS[command], "-j", str(job)], timeout_seconds
    )
    if status and not re.search(UNKNOWN_JOB.encode(), errors + output[-4096:]):
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise SlurmError(f"{command} failed: {printable(cause) or f'exit status {status}'}")
    try:
        return [] if status else address.select(parse_jobs(output))
    except SlurmError as error:
        raise SlurmError(f"{command} failed: {error}") from None


def _run(arguments: list[str], timeout_seconds: float) -> tuple[int, bytes, bytes]:
    # These variables are people's standing filters and formats, which would hide jobs.
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    try:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environ,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise SlurmError(f"{arguments[0]} is not on PATH") from None
    except OSError as error:
        raise SlurmError(f"{arguments[0]} cannot be run: {error.strerror}") from None
    with process:
        try:
            output, errors = process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            raise SlurmTimeoutError(
                f"{arguments[0]} did not answer within {timeout_seconds:g} s"
            ) from None
        finally:
            if process.returncode is None:
                # The whole group, since sites often wrap Slurm's commands in scripts.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output, errors


def _waits_in(record: Record, task: int) -> bool:
    """Whether the task is in a list such as `1,4-10:2%1`, or in a mask such as `0xE`."""
    tasks = record.array_tasks.partition("%")[0]
    if re.fullmatch(r"0x[0-9A-Fa-f]+", tasks):
        return bool(int(tasks, 16) >> task & 1)
    ranges = re.findall(r"([0-9]{1,10})(?:-([0-9]{1,10}))?(?::([1-9][0-9]{0,9}))?", tasks)
    return any(task in range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in ranges)
