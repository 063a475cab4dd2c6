"""Sample journals, and everything that a user can do with a run. tools/fuzz.py uses these too."""

import io
import json
import zlib

from rich.console import Console

from recorders import Event, Job, JournalError, _encoding
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.interchange.jsonl import lines
from recorders.journal import file_names, format
from recorders.journal.stores.segments import SegmentedStore
from recorders.journal.writer import FrameWriter
from recorders.report.terminal import print_report
from recorders.runs.run import Run
from tests.support.scripted import EPOCH_SECONDS, SECOND, Script, make_header


class Memory:
    """A run's directory, which is a dict."""

    location = "/memory/job"

    def __init__(self, data):
        self.data = data

    def files(self, prefix=""):
        return {name: len(data) for name, data in self.data.items() if name.startswith(prefix)}

    def read(self, name, offset, size):
        return self.data[name][offset : offset + size]

    def create(self, name, data):
        self.data[name] = data

    def delete(self, name):
        del self.data[name]


def header(rank=0, attempt=0):
    job = Job("job", rank, 2, leader=not rank, host=f"n{rank}", pid=7, metadata={"team": "x"})
    return make_header(
        job,
        serial=attempt,
        limits=StallLimits(2.0),
        rates=Rates(tokens_per_step=8, price_per_hour=1),
        window_seconds=(5, 3600),
        silence_seconds=32,
    )


def name_of(header):
    return f"{file_names.stem_of(header)}.journal"


def story(start=1, first=0, steps=12):
    """A job with a little of everything."""
    script = [
        (Event.START_JOB, {}),
        (Event.HEARTBEAT, {"details": {"counters": {"bad_events": 1}}}),
    ]
    for step in range(first, first + steps):
        script += [
            (Event.START_STEP, {"step": step}),
            (Event.START_SECTION, {"name": "sync"}),
            (Event.END_SECTION, {"name": "sync"}),
            (Event.END_STEP, {"step": step, "values": {"loss": step / 4}}),
        ]
        if step % 5 == 4:
            script += [(Event.START_CHECKPOINT_SAVE, {}), (Event.END_CHECKPOINT_SAVE, {})]
    script += [
        (Event.START_STEP, {"step": first + steps}),
        (Event.START_CALL, {"details": {"actor": "a", "endpoint": "b", "id": 1}}),
        *[(Event.HEARTBEAT, {})] * 3,
        (Event.STALL, {"details": {"phase": "step", "step": 1, "seconds": 9.0, "stacks": "s"}}),
        (Event.FAILURE, {"details": {"type": "E", "message": "m", "place": "p", "fatal": True}}),
        (Event.END_JOB, {}),
    ]
    process = Script(header(), start * SECOND)
    for event, fields in script:
        process.now += 5 * SECOND if event is Event.HEARTBEAT else SECOND // 10
        process.record(event, **fields)
    return process.entries


def frames_of(header, entries, size=16, roll_up_every=2):
    writer, frames = FrameWriter(header), [format.encode_header(header)]
    for index, batch in enumerate(_encoding.encode(entries, size), 1):
        frames.append(writer.add(batch))
        if index % roll_up_every == 0:
            frames.append(writer.rollup())
    return frames if index % roll_up_every == 0 else [*frames, writer.rollup()]


def neighbours():
    """The other rank, and the leader's next attempt."""
    stories = ((header(1), story()), (header(0, 1), story(start=60, first=10, steps=4)))
    return {name_of(head): b"".join(frames_of(head, entries)) for head, entries in stories}


def checksummed(pieces):
    """A file of these kinds and payloads in which every checksum holds, the rollups' too."""
    data, covered = b"", 0
    for kind, payload in pieces:
        if kind == format.ROLLUP and len(payload) >= 8:
            payload = payload[:4] + covered.to_bytes(4, "little") + payload[8:]
        frame = format.frame(kind, payload)
        data, covered = data + frame, zlib.crc32(frame, covered) if kind == format.BATCH else 0
    return data


def read(files):
    return Run(SegmentedStore(Memory(files))).refresh()


def exercise(files):
    """Reports on the run and exports it. Only JournalError may come of that."""
    try:
        run = read(files)
        summary = run.summary()
    except JournalError:
        return None
    json.dumps(summary.to_dict(), allow_nan=False)
    print_report(summary, Console(file=io.StringIO()), everything=True)
    run.summary(since=EPOCH_SECONDS + 7, until=EPOCH_SECONDS + 9)
    for process in run.processes:
        for _ in lines(process.timeline, process.entries()):
            pass
    return run
