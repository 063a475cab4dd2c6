"""Goodput, its breakdown, step time and the loop's values as TensorBoard scalars."""

from __future__ import annotations

import json
import os
import re
import struct
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from recorders import metrics
from recorders.analysis.timeline.step_rule import RELOADING_PHASES, classify_step
from recorders.backends.event_files import BucketEventFiles, LocalEventFiles
from recorders.backends.labels import LabelNamer
from recorders.base import DoctorCheck, Recorder, Update
from recorders.errors import RecordersError
from recorders.events import Entry, Event
from recorders.journal.stores.locations import absolute_path, is_url
from recorders.registry import importing_sdk, register_recorder
from recorders.summary import CUSTOM

__all__ = ["TensorBoardRecorder"]

# For each value in one export. TensorBoard itself draws 1,000 points of a whole run.
_MAX_POINTS = 1000

# An `Event` message, as keywords.
_Record = dict[str, Any]


@register_recorder("tensorboard")
class TensorBoardRecorder(Recorder):
    """Writes the leader's metrics and values as TensorBoard event files, without TensorFlow.

    Args:
        logdir: Files go to LOGDIR/RUN, which may be in a bucket.
            The default is `tensorboard` in the run directory.
    """

    def __init__(self, *, logdir: str | None = None) -> None:
        if logdir and is_url(logdir):
            from recorders.journal.stores.bucket import check_url

            check_url(logdir)
        self._cwd = os.getcwd()
        self._logdir = absolute_path(logdir) if logdir and not is_url(logdir) else logdir
        self._tags = LabelNamer("tensorboard", str, max_bytes=256)
        self._axis = _Axis()
        self._files: LocalEventFiles | BucketEventFiles | None = None
        self._has_entries = False
        self._described = False
        # Restarts that are not in a file yet. Losing one would leave dead steps on show.
        self._restarts: list[_Record] = []

    def export(self, update: Update) -> None:
        if not update.job.leader:
            return
        records = [*self._restarts, *self._from_entries(update), *self._from_summary(update)]
        self._restarts = [record for record in records if "session_log" in record][-100:]
        directory = self._directory(update)
        try:
            self._append(directory, records)
        except OSError as error:
            self._described = False
            raise RecordersError(
                f"Cannot write to {directory}: {error.strerror or error}. "
                "Set `logdir` to a writable directory."
            ) from error
        self._restarts = []

    def doctor_check(self) -> DoctorCheck:
        is_local = self._logdir and not is_url(self._logdir)
        directories = {"logdir": self._logdir} if self._logdir and is_local else {}
        return DoctorCheck(directories=directories, failure_counters=())

    def _directory(self, update: Update) -> str:
        # A directory of its own: a restart hides the later steps of every file beside it.
        if self._logdir is None and update.run_dir and not is_url(update.run_dir):
            return os.path.join(absolute_path(update.run_dir), "tensorboard")
        run = re.sub(r"[/\x00]|^\.", "_", update.job.run)
        return os.path.join(self._logdir or os.path.join(self._cwd, "tensorboard"), run)

    def _from_entries(self, update: Update) -> Iterator[_Record]:
        axis = self._axis
        for entry in update.entries:
            self._has_entries = True
            if entry.event is Event.START_JOB or _ends_reload(entry):
                axis.reloaded = True
            elif entry.event is Event.START_STEP and axis.start_step(entry.step):
                if axis.steps > 1:
                    yield from self._values(update)
                yield _restart(entry.time, axis.position)
            if entry.values and entry.event is not Event.SECTION_TIME:
                axis.hold(entry)
        # Before the first step, values wait: the restart that it brings could hide them.
        if axis.steps or update.final:
            yield from self._values(update)

    def _values(self, update: Update) -> Iterator[_Record]:
        for name, when, position, value in self._axis.release():
            yield _scalars(when, position, {self._tags.get(f"value/{name}", update): value})

    def _from_summary(self, update: Update) -> Iterator[_Record]:
        summary = update.summary
        axis = self._axis
        when = summary.end or time.time()
        if not self._has_entries and summary.last_step is not None:
            # `watch` hands over summaries alone.
            axis.reloaded = True
            if summary.last_step != axis.position and axis.start_step(summary.last_step):
                yield _restart(when, axis.position)
        elif not axis.steps:
            # A point at a step below the earlier attempts' would hide all of theirs above it.
            if not (update.final and summary.whole_run):
                return
            started = [a.last_step for a in summary.attempts if a.last_step is not None]
            axis.position = started[-1] if started else 0
        readings = {
            self._tags.get(sample.path, update): sample.value
            for sample in metrics.samples(summary, update.job)
            if not (self._has_entries and sample.metric.name == "value")
        }
        yield _scalars(when, axis.position, readings)
        if update.job.metadata and not self._described:
            self._described = True
            text = json.dumps(dict(update.job.metadata), indent=2, default=str)
            # Indented, it is a code block, in which Markdown and HTML mean nothing.
            yield _text(when, axis.position, "metadata", textwrap.indent(text, "    "))

    def _append(self, directory: str, records: list[_Record]) -> None:
        # TensorBoard's own writers import TensorFlow where it is installed, and start a thread.
        with importing_sdk("tensorboard"):
            from google_crc32c import value as crc32c
            from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped, unused-ignore]

        def encode(record: _Record) -> bytes:
            return _frame(event_pb2.Event(**record).SerializeToString(), crc32c)

        if self._files is None:
            kind = BucketEventFiles if is_url(directory) else LocalEventFiles
            self._files = kind(directory)
        header = encode({"wall_time": time.time(), "file_version": "brain.Event:2"})
        self._files.append(b"".join(map(encode, records)), header)


class _Axis:
    """Places steps on TensorBoard's axis, and holds values until they are written."""

    def __init__(self) -> None:
        self.position = 0
        self.steps = 0
        #: Whether a step number that goes back now means that later steps were lost.
        self.reloaded = False
        self._offset = 0
        self._held: dict[str, deque[tuple[float, int | None, float]]] = {}

    def start_step(self, step: int | None) -> bool:
        """Moves to a step. Returns whether it replaces whatever was written from there on."""
        position = self.position + 1 if step is None else step + self._offset
        kind = "forward"
        if self.steps:
            kind = classify_step(position, self.position, reloaded=self.reloaded)
        if kind == "reset":
            # A counter that starts over loses no work, so the curve carries on.
            self._offset += self.position + 1 - position
            position = self.position + 1
        self.position = position
        self.reloaded = False
        self.steps += 1
        return kind == "rollback" or self.steps == 1

    def hold(self, entry: Entry) -> None:
        here = self.position if self.steps else None
        position = here if entry.step is None else entry.step + self._offset
        for name, value in entry.values.items():
            if name not in self._held:
                self._held[name] = deque(maxlen=None if self.steps else _MAX_POINTS)
            self._held[name].append((entry.time, position, value))

    def release(self) -> Iterator[tuple[str, float, int, float]]:
        """Yields name, time, position and value of what is held, thinned but with the last."""
        held = self._held
        self._held = {}
        for name, points in held.items():
            stride = -(-len(points) // _MAX_POINTS)
            for when, position, value in list(points)[(len(points) - 1) % stride :: stride]:
                yield name, when, self.position if position is None else position, value


def _ends_reload(entry: Entry) -> bool:
    if not (entry.event.is_end and entry.event.span_kind == "phase"):
        return False
    return (entry.event.phase_name or f"{CUSTOM}{entry.name}") in RELOADING_PHASES


def _restart(when: float, step: int) -> _Record:
    return {"wall_time": when, "step": step, "session_log": {"status": "START"}}


def _scalars(when: float, step: int, readings: dict[str, float]) -> _Record:
    values = [{"tag": tag, "simple_value": value} for tag, value in readings.items()]
    return {"wall_time": when, "step": step, "summary": {"value": values}}


def _text(when: float, step: int, tag: str, text: str) -> _Record:
    value = {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.encode()]},
    }
    return {"wall_time": when, "step": step, "summary": {"value": [value]}}


def _frame(message: bytes, crc32c: Callable[[bytes], int]) -> bytes:
    """A TFRecord: the length and the message, each followed by its masked checksum."""

    def checked(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(message))) + checked(message)
