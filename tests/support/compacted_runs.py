"""Made-up runs to compact, and what a user sees of them."""

import json
import random

import recorders
from recorders import Event, Job, _encoding
from recorders.journal import file_names, format
from recorders.journal.stores import open_store
from recorders.journal.stores.segments import Segment
from recorders.journal.writer import FrameWriter
from tests.support import python
from tests.support.jsonl_runs import invoke
from tests.support.scripted import EPOCH_NS, SECOND, Script, make_header

#: Compacts copies of a run, each in a process that is killed one step later than the one before.
_KILLED_AT_EACH_STEP = """
    import importlib, itertools, os, signal, sys
    from recorders.journal.stores import bucket, open_store
    from recorders.runs.compact import compact_run

    source, copies, drop_before_ns = sys.argv[1:]
    if int(drop_before_ns):
        # Once, so that each child need not import what a summary takes.
        compact_run(open_store(source), drop_before_ns=int(drop_before_ns), dry_run=True)
    if "://" in copies:
        importlib.import_module({"s3": "s3fs", "gs": "gcsfs"}[copies[:2]])
    CHANGES = {"os.mkdir", "os.rmdir", "os.rename", "os.remove", "os.chmod", "os.chown", "upload"}

    def audited(method):
        return lambda *args: sys.audit("upload") or method(*args)

    bucket.Bucket.create = audited(bucket.Bucket.create)
    bucket.Bucket.delete = audited(bucket.Bucket.delete)

    def compact(last_step):
        store = open_store(f"{copies}/{last_step}/job")
        for name in os.listdir(source):
            with open(os.path.join(source, name), "rb") as file:
                store.create(name, file.read())
        steps = itertools.count()

        def count(event, arguments):
            is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
            if is_change and next(steps) == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        os._exit(len(compact_run(store, drop_before_ns=int(drop_before_ns) or None).errors))

    for last_step in itertools.count():
        pid = os.fork()
        if not pid:
            compact(last_step)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status != -signal.SIGKILL:
            print(last_step)
            sys.exit(status)
"""


def attempt(steps, *, rank=0, ranks=1, start_s=0, slow=(), is_killed=False):
    """Return a process that takes steps of about a second, with nanosecond jitter."""
    rng = random.Random(start_s)
    job = Job("job", rank, ranks, leader=not rank, host=f"n{rank}")
    header = make_header(job, start_ns=start_s * SECOND, serial=start_s * 100 + rank)
    script = Script(header, start_s * SECOND).record(Event.START_JOB)
    for step in steps:
        script.record(Event.START_DATA_LOADING)
        script.now += rng.randrange(SECOND // 20, SECOND // 10)
        script.record(Event.END_DATA_LOADING).record(Event.START_STEP, step)
        script.record(Event.START_SECTION, name="forward")
        script.now += round(rng.gauss(2 if step in slow else 1, 0.01) * SECOND)
        script.record(Event.END_SECTION, name="forward")
        script.record(Event.END_STEP, step, values={"loss": round(rng.gauss(512, 8)) / 256})
    return script if is_killed else script.end()


def journal(script):
    """Return the name and the bytes of the journal that a process would have written."""
    writer = FrameWriter(script.header)
    frames = [writer.add(batch) for batch in _encoding.encode(script.entries, 28)]
    if script.entries[-1].event is Event.END_JOB:
        frames.append(writer.rollup())
    data = format.encode_header(script.header) + b"".join(frames)
    return file_names.journal_name(script.header), data


def write(run_dir, *scripts, segments=0):
    """Write each journal whole, or in that many segments. Return the directory."""
    store = open_store(run_dir)
    for name, data in map(journal, scripts):
        if not segments:
            store.create(name, data)
        for index in range(segments):
            start = len(data) * index // segments
            end = len(data) * (index + 1) // segments
            store.create(Segment(start, end).name_in(name), data[start:end])
    return run_dir


def contents(run_dir):
    """Return every file's bytes, as a reader gets them."""
    store = open_store(run_dir)
    return {name: store.read(name, 0, size) for name, size in store.files().items() if size}


def stored(run_dir):
    """Return the sizes of the files as they are stored."""
    return open_store(run_dir).stored.files()


def summary(run_dir, *window):
    return recorders.summarize(run_dir, *window).to_dict()


def compact(run_dir, *args, status=0):
    """Run the command, and return what it says of the first run."""
    return json.loads(invoke("compact", run_dir, "--json", *args, status=status).stdout)["runs"][0]


def killed_at_each_step(source, copies, drop_before_s=None):
    """Return copies of a run whose compaction got SIGKILL, one for each step that it takes."""
    drop_before_ns = 0 if drop_before_s is None else EPOCH_NS + drop_before_s * SECOND
    result = python(_KILLED_AT_EACH_STEP, source, copies, drop_before_ns, timeout=600)
    assert result.returncode == 0, result.stderr
    return [f"{copies}/{step}/job" for step in range(int(result.stdout))]
