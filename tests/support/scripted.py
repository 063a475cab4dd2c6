"""The one builder of made-up runs: their clock, headers, entries, timelines and journals.

The other modules of this folder build on it, and add only the words that their tests script with.
"""

import itertools

from recorders import Entry, Event, _encoding
from recorders.analysis.timeline.header import Header
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.events import PHASES
from recorders.journal.file_names import new_id
from recorders.journal.stores import open_store
from recorders.journal.writer import write_journal

SECOND = 10**9
#: When every made-up run begins: the start of 2026, UTC.
EPOCH_SECONDS = 1_767_225_600
EPOCH_NS = EPOCH_SECONDS * SECOND

_serials = itertools.count()


def make_header(job, *, start_ns=0, offset_ns=EPOCH_NS, serial=None, **fields):
    """Return a header with a new id. The same `serial` and offset give the same id."""
    serial = next(_serials) if serial is None else serial
    process_id = new_id(offset_ns, f"{serial:012x}")
    return Header(id=process_id, job=job, start_ns=start_ns, offset_ns=offset_ns, **fields)


def phase_events(name):
    """Return the events that start and end a phase, and the name that their entries carry."""
    if name in PHASES:
        return *PHASES[name], None
    return Event.START_CUSTOM_BADPUT_EVENT, Event.END_CUSTOM_BADPUT_EVENT, name


class Script:
    """What one process recorded, on a clock that moves only when told.

    It unpacks as its header and its entries. Methods return the script, so calls can be chained.
    """

    #: The unit of `now`, which is the process's monotonic clock.
    TICK_NS = 1

    def __init__(self, header, now=0):
        self.header = header
        self.now = now
        self.entries = []

    def __iter__(self):
        return iter((self.header, self.entries))

    @property
    def now_ns(self):
        return round(self.now * self.TICK_NS)

    def record(self, event, step=None, **fields):
        self.entries.append(Entry(event, self.now_ns, step, **fields))
        return self

    def end(self):
        return self.record(Event.END_JOB)


def build_timeline(process, *, bounded=False, size=4096, roll_up=True, **liveness):
    """Return the timeline of a header and its entries.

    Args:
        process: A `Script`, or a pair of a header and entries.
        bounded: Forget old detail, as a training process does.
        size: The most records in one batch.
        roll_up: Roll up whenever that is due, as a writer does.
        **liveness: Fields of `Liveness`. Without any, the process is over.
    """
    header, entries = process
    timeline = Timeline(header, bounded=bounded)
    for batch in _encoding.encode(entries, size):
        timeline.feed(batch)
        if roll_up and timeline.due:
            timeline.roll_up()
    timeline.observe(Liveness(**liveness))
    return timeline


def write_run(processes, run_dir):
    """Write a journal for each `Script`, or pair of a header and entries. Return the directory."""
    store = open_store(run_dir)
    for header, entries in processes:
        write_journal(store, header, entries)
    return run_dir
