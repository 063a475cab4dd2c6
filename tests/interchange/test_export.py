import gzip
import json
import random
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recorders import Entry, Event, Job
from recorders.analysis.timeline.header import Header
from recorders.journal.stores import open_store
from recorders.journal.writer import write_journal
from tests.journal.test_object_storage import server, store  # noqa: F401
from tests.support import ROOT, python
from tests.support.jsonl_runs import NASTY, T0, imported, invoke, line, restarted, steps, summary
from tests.support.simulator import Scenario, simulate

_JOB = """
    import ctypes, os, sys, threading, time
    from recorders import Event, measurement

    run_dir, rank, first, fate, text = sys.argv[1:]
    measurement.initialize(
        dir=run_dir, run="job", rank=int(rank), world_size=2, price_per_hour=9.5,
        stall_limits={"data_loading": 0.2}, metadata={"team": text, "lr": 0.1, "mesh": {"dp": [2]}},
    )
    measurement.record(Event.START_JOB)
    measurement.record(Event.END_EVALUATION)
    for step in range(int(first), 12):
        with measurement.phase("data_loading"):
            time.sleep(0.4 if step == 3 else 0)
        measurement.record(Event.START_STEP, step)
        saver = threading.Thread(target=measurement.phase("checkpoint_save")(lambda: None))
        saver.start()
        with measurement.call(actor="learner", endpoint="train"), measurement.section("sync"):
            if step == 8 and fate == "raise":
                raise ValueError(text)
            if step == 8 and fate == "kill":
                os.kill(os.getpid(), 9)
            if step == 8 and fate == "segfault":
                ctypes.string_at(0)
        saver.join()
        measurement.record(Event.END_STEP, step, loss=float("nan"), top=float("inf"), tokens=64)
        measurement.record(Event.SECTION_TIME, step, name="forward", seconds=0.000123456789)
        with measurement.phase(text):
            measurement.record("no such event")
"""


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    """Two ranks, three attempts, and every way to end."""
    root = tmp_path_factory.mktemp("real")
    env = {"RECORDERS_RING_DIR": str(tmp_path_factory.mktemp("rings"))}
    for first, fates in ((0, ("raise", "kill")), (5, ("segfault", "raise")), (6, ("", ""))):
        for rank, fate in enumerate(fates):
            result = python(_JOB, root, rank, first, fate, NASTY, env=env)
            assert bool(result.returncode) == bool(fate), result.stderr
    return root / "job"


def exported(run_dir, kind="jsonl"):
    return invoke("export", run_dir, "--format", kind).stdout_bytes


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def bare(data):
    """An export's lines without what names their process and order."""
    public = ("time", "event", "step", "name", "rank", "thread", "details")
    return [{k: v for k, v in strict(text).items() if k in public} for text in data.splitlines()]


@pytest.mark.slow
def test_export_then_import_changes_nothing(real_run):
    original, data = summary(real_run), exported(real_run)
    assert original["findings"] and original["counters"] and original["cost"]
    lines = data.splitlines(keepends=True)
    imported(b"".join(random.Random(0).sample(lines, len(lines))), "runs/copy")
    assert summary("runs/copy") == original
    assert exported("runs/copy").count(b"\n") == len(lines)


def test_lines_are_strict_json_and_each_has_the_metadata(real_run):
    lines = list(map(strict, exported(real_run).splitlines()))
    assert all(item["metadata"]["team"] == NASTY for item in lines)
    assert {"loss": "NaN", "top": "Infinity", "tokens": 64} in [x.get("values") for x in lines]


def test_an_export_adds_nothing_to_its_own_run_even_without_its_bookkeeping(real_run):
    shutil.copytree(real_run, "runs/job")
    data = exported("runs/job")
    assert "Imported 0 events" in imported(data)
    assert "Imported 0 events" in imported(bare(data))


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_parts_of_an_export_count_once(real_run, order):
    lines = exported(real_run).splitlines(keepends=True)
    for part in [lines[:60], lines[30:200], lines[200:]][::order]:
        imported(b"".join(part))
    assert summary() == summary(real_run)
    # Through floats, as jq and pandas would pass the times.
    assert "Imported 0 events" in imported(list(map(strict, lines)))


_ENTRIES = st.lists(
    st.tuples(
        st.sampled_from([*Event, *[Event.START_STEP, Event.END_STEP] * 4]),
        st.sampled_from([0, 1, 10**9 + 7, 2000 * 10**9, -5]),
        st.none() | st.integers(0, 5),
        st.sampled_from([None, "a", "sync"]),
        st.dictionaries(st.sampled_from(["loss", "tokens"]), st.floats()),
        st.integers(0, 1),
    ),
    min_size=1,
    max_size=30,
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(_ENTRIES, min_size=1, max_size=3))
def test_any_journals_survive_export_and_import(tmp_path_factory, processes):
    root, now = tmp_path_factory.mktemp("any"), 10**12
    for index, items in enumerate(processes):
        job, offset = Job("job", index % 2, 2, leader=index % 2 == 0), T0 * 10**9 + index
        header = Header(f"{offset:x}-{index}", job, now, offset, "clock", window_seconds=(60,))
        entries = [
            Entry(event, now := now + passed, step, name, values, thread=thread)
            for event, passed, step, name, values, thread in items
        ]
        write_journal(open_store(root / "a"), header, entries)
    invoke("import", "-", "--into", root / "b", input=exported(root / "a"))
    assert summary(root / "b") == summary(root / "a")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_simulated_history_survives_export_and_import(seed):
    scenario = Scenario(steps=1000, between_failures=300, hangs=0.3, stalls=0.002, noise=0.1)
    simulate(scenario, seed).write("runs/original")
    imported(exported("runs/original"))
    original = summary("runs/original")
    assert summary() == original
    lines = bare(exported("runs/original"))
    imported(random.Random(seed).sample(lines, len(lines)), "runs/bare")
    assert summary("runs/bare")["seconds"] == pytest.approx(original["seconds"], abs=0.001)


@pytest.mark.slow
def test_every_command_takes_a_bucket(store):  # noqa: F811
    imported(restarted()[:150], f"{store.dir}/job")
    imported(restarted(), f"{store.dir}/job")
    assert [run["goodput"] for run in summary(store.dir)["runs"]] == [120 / 170]
    assert exported(f"{store.dir}/job").count(b"\n") == len(restarted())
    assert "70.6%" in invoke("report", f"{store.dir}/job", "--html", "-").stdout


def test_a_name_ending_in_gz_is_compressed_and_a_failure_keeps_the_old_file(monkeypatch):
    imported(restarted())
    invoke("export", "runs/job", "-o", "out/job.jsonl.gz")
    assert gzip.decompress(Path("out/job.jsonl.gz").read_bytes()) == exported("runs/job")
    Path("out/old.parquet").write_text("old")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[parquet]" in invoke("export", "runs/job", "-o", "out/old.parquet", status=2).output
    assert Path("out/old.parquet").read_text() == "old" and len(list(Path("out").iterdir())) == 2


def test_duckdb_runs_the_documented_query_on_the_parquet(real_run):
    invoke("export", real_run, "--format", "parquet", "-o", "events.parquet")
    [(count, team)] = duckdb.sql("SELECT count(*), min(metadata) FROM 'events.parquet'").fetchall()
    assert (count, json.loads(team)["team"]) == (exported(real_run).count(b"\n"), NASTY)

    imported([line(0, "START_JOB", host="n1"), *steps(0, 1, 3, values={"loss": 2.5})])
    invoke("export", "runs/job", "-o", "events.parquet")
    (sql,) = re.findall("```sql\n(.*?)```", (ROOT / "docs/reports.md").read_text(), re.DOTALL)
    assert duckdb.sql(sql).fetchall() == [(0, "n1", 3, 1.0, 2.5)]


def perfetto(trace):
    """Slices by name, with their count and seconds. Fails if Perfetto met any error."""
    if not shutil.which("node"):
        pytest.skip("Perfetto's engine needs Node.js")
    from tools.perfetto_query import query

    rows = query(
        trace,
        "SELECT name, count(*) n, sum(dur) / 1e9 s FROM slice GROUP BY name UNION ALL "
        "SELECT name, -1, value FROM stats WHERE severity != 'info' AND value > 0",
    )
    assert [row for row in rows if row["n"] < 0] == []
    # Perfetto leaves JSON's escapes in a name.
    return {json.loads(f'"{row["name"]}"'): (row["n"], row["s"]) for row in rows}


@pytest.mark.slow
def test_perfetto_keeps_spans_that_overlap_or_never_end():
    def span(kind, start, end, **fields):
        return [line(start, f"START_{kind}", **fields), line(end, f"END_{kind}", **fields)]

    imported(
        [
            line(0, "START_JOB"),
            *span("STEP", 1, 5, step=1),
            *span("DATA_LOADING", 2, 4),
            *span("EVALUATION", 3, 6),
            *span("CHECKPOINT_SAVE", 2, 9, thread=1),
            *span("CALL", 1, 4, actor="a", endpoint="x"),
            *span("CALL", 2, 8, actor="a", endpoint="y"),
            *span("SECTION", 4, 4, name="empty"),
            line(6, "START_COMPILATION"),
            line(7, "START_STEP", 2, values={"loss": 1, "bad": "NaN"}),
            line(8, "START_CUSTOM_BADPUT_EVENT", name=NASTY),
            line(10, "FAILURE"),
        ]
    )
    assert perfetto(exported("runs/job", "trace")) == {
        "attempt": (1, 10),
        "step": (2, 7),
        "data_loading": (1, 2),
        "evaluation": (1, 3),
        "checkpoint_save": (1, 7),
        "a.x": (1, 3),
        "a.y": (1, 6),
        "empty": (1, 0),
        "compilation": (1, 1),
        NASTY.replace("\x1b", "\\x1b"): (1, 2),
        "failure": (1, 0),
    }


@pytest.mark.slow
def test_perfetto_keeps_every_slice_of_a_real_run_and_of_a_tangle(real_run):
    chance = random.Random(1)
    spans = [e.name for e in Event if e.name.endswith(("STEP", "SAVE", "SECTION", "CALL", "ION"))]
    tangle = [
        line(chance.randrange(400) / 7, chance.choice(spans), rank=7, thread=chance.randrange(2))
        for _ in range(1500)
    ]
    shutil.copytree(real_run, "runs/job")
    imported(tangle)
    trace = exported("runs/job", "trace")
    written = Counter(e["name"] for e in strict(trace)["traceEvents"] if e["ph"] in "Xi")
    assert {name: count for name, (count, _) in perfetto(trace).items()} == written
    assert written["step"] == exported("runs/job").count(b'"START_STEP"')
