import codecs
import gzip
import io
import json
import math
import random
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recorders
from recorders import Event, JournalError
from recorders.interchange import importer
from recorders.journal import format
from recorders.journal.stores.local import Directory
from recorders.runs.run import Run
from tests.support.jsonl_runs import (
    as_bytes,
    imported,
    invoke,
    line,
    pretraining,
    restarted,
    steps,
    summary,
)


def spent(report):
    return {name: seconds for name, seconds in report["seconds"].items() if seconds}


def events(run_dir="runs/job"):
    return [entry.event.name for _, entry in recorders.read_entries(run_dir)]


def files(run_dir="runs/job"):
    return {path.name: path.read_bytes() for path in Path(run_dir).iterdir()}


def shuffled(lines, seed=0):
    return random.Random(seed).sample(lines, len(lines))


def test_each_start_opens_an_attempt_and_one_with_no_end_was_killed():
    assert "Imported 283 events" in imported(restarted())
    report = summary()
    assert spent(report) == {"productive": 120, "wasted_progress": 20, "restart": 30}
    assert [a["outcome"] for a in report["attempts"]] == ["killed", "completed"]
    assert (report["run"], report["warnings"], report["counters"]) == ("job", [], {})


def _zoned(item, hours):
    when = datetime.fromtimestamp(item["time"], timezone(timedelta(hours=hours)))
    return item | {"time": when.isoformat()}


_SAVED = {
    "bom": lambda lines: codecs.BOM_UTF8 + as_bytes(lines),
    "crlf": lambda lines: as_bytes(lines).replace(b"\n", b"\r\n"),
    "blank lines": lambda lines: b"\n \t\n" + as_bytes(lines).replace(b"\n", b"\n\n"),
    "no last newline": lambda lines: as_bytes(lines).strip(),
    "gzip": lambda lines: gzip.compress(codecs.BOM_UTF8 + as_bytes(lines)),
    "utf-16": lambda lines: as_bytes(lines).decode().encode("utf-16"),
    "array": lambda lines: json.dumps(lines, indent=2).encode(),
    "jq": lambda lines: "\n".join(json.dumps(x, indent=2) for x in lines).encode(),
    "case": lambda lines: as_bytes(x | {"event": x["event"].title()} for x in lines),
    "keys": lambda lines: as_bytes({k.upper(): v for k, v in x.items()} for x in lines),
    "strings": lambda lines: as_bytes({k: f" {v} " for k, v in x.items()} for x in lines),
    "floats": lambda lines: as_bytes(
        {k: v * 1.0 if isinstance(v, int) else v for k, v in x.items()} for x in lines
    ),
    "nulls": lambda lines: as_bytes(
        {"step": None, "rank": None, "values": None} | x for x in lines
    ),
    "zones": lambda lines: as_bytes(_zoned(x, (0, 5.5, -8)[i % 3]) for i, x in enumerate(lines)),
    "reversed": lambda lines: as_bytes(lines[::-1]),
    "shuffled": lambda lines: as_bytes(shuffled(lines)),
    "twice over": lambda lines: as_bytes(lines + lines[40:]),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", _SAVED)
def test_a_file_gives_the_same_journals_however_it_was_saved(way):
    assert importer.convert(_SAVED[way](restarted())) == importer.convert(as_bytes(restarted()))


@pytest.mark.parametrize(
    "time",
    [
        "1767225600.123456789",
        "1.767225600123456789e9",
        '"2026-01-01T00:00:00.123456789Z"',
        '"2026-01-01 05:30:00.1234567891+0530"',
        '"2026-01-01t00:00:00,123456789"',
    ],
)
def test_times_keep_every_nanosecond(time):
    imported(f'{{"time": {time}, "event": "START_JOB"}}'.encode())
    assert next(recorders.read_entries("runs/job"))[1].time_ns == 1767225600_123456789


_TIES = [
    line(0, "START_JOB"),
    line(0, "START_CHECKPOINT_SAVE"),  # The outer one, although its code is the higher.
    line(0, "START_DATA_LOADING"),
    line(1, "END_DATA_LOADING"),
    line(3, "END_CHECKPOINT_SAVE"),
    line(3, "START_STEP", 1),
    line(3, "START_DATA_LOADING"),
    line(4, "END_DATA_LOADING"),
    line(4, "START_DATA_LOADING"),
    line(5, "END_DATA_LOADING"),
    line(6, "END_STEP", 1),
    line(6, "START_STEP", 2),
    line(6, "END_STEP", 2),
    line(6, "START_STEP", 3),
    line(7, "END_STEP", 3),
    line(7, "START_CHECKPOINT_RESTORE"),
    line(7, "END_CHECKPOINT_RESTORE"),
    line(7, "START_STEP", 3),
    line(8, "START_CUSTOM_BADPUT_EVENT", custom_badput_event_type="sdc"),
    line(9, "END_CUSTOM_BADPUT_EVENT"),
    line(9, "END_STEP", 3),
    line(9, "END_JOB"),
    line(9, "START_JOB"),
    line(9, "START_STEP", 4),
    line(10, "START_STEP", 5),
    line(10, "FAILURE", details={"type": "ValueError"}),
    line(10, "END_JOB"),
    line(12, "START_JOB"),
    line(12, "END_JOB"),
]


@pytest.mark.parametrize("seed", range(5))
def test_events_of_one_instant_are_put_in_the_order_they_happened(seed):
    imported(shuffled(_TIES, seed))
    assert events() == [item["event"] for item in _TIES]
    report = summary()
    assert [a["outcome"] for a in report["attempts"]] == ["completed", "failed", "completed"]
    assert (report["seconds"]["custom:sdc"], report["seconds"]["data_loading"]) == (1, 3)
    assert report["counters"] == {}


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_any_lines_give_the_same_journals_in_any_order(data):
    item = st.builds(
        line,
        st.integers(0, 3),
        st.sampled_from([e.name for e in Event if e is not Event.SECTION_TIME]),
        st.none() | st.integers(0, 2),
        name=st.sampled_from([None, "a", "b"]),
        rank=st.integers(0, 1),
        host=st.sampled_from([None, "n1", "n2"]),
    )
    lines = data.draw(st.lists(item, min_size=1, max_size=25))
    again = data.draw(st.permutations(lines))
    assert importer.convert(as_bytes(again)) == importer.convert(as_bytes(lines))


def test_what_some_lines_say_of_a_process_holds_for_the_others():
    lines = restarted(metadata={"team": "a"})
    lines[3] |= {"rank": 0, "host": "n1", "role": "learner"}
    imported(lines)
    jobs = {
        (j.role, j.rank, j.host, j.metadata["team"]) for j, _ in recorders.read_entries("runs/job")
    }
    assert jobs == {("learner", 0, "n1", "a")}
    assert summary()["goodput"] == 120 / 170


def test_a_side_role_with_the_same_rank_is_another_process():
    side = [line(5, "START_JOB", role="eval"), line(50, "END_JOB", role="eval")]
    imported(restarted() + side)
    assert summary()["goodput"] == 120 / 170
    assert list(Run("runs/job").refresh().ranks) == [("trainer", 0), ("eval", 0)]


def test_the_world_size_is_counted_for_each_attempt_even_from_a_file_a_rank():
    for rank in range(4):
        lines = restarted() if rank < 2 else restarted()[:201]
        imported([item | {"rank": rank} for item in lines])
    assert [attempt["world_size"] for attempt in summary()["attempts"]] == [4, 2]
    imported(restarted(world_size=64), "runs/given")
    assert summary("runs/given")["attempts"][0]["world_size"] == 64


def test_values_may_be_strings_or_not_finite():
    values = {"a": "2.5", "b": "NaN", "c": "-Infinity", "d": None}
    imported([line(0, "START_STEP", 1), line(1, "END_STEP", 1, values=values)])
    found = recorders.summarize("runs/job").values
    assert (found["a"], found["c"], "d" in found) == (2.5, -math.inf, False)
    assert math.isnan(found["b"])


def test_spaces_and_the_form_of_accents_do_not_part_a_phase_from_its_end():
    start = line(0, "START_CUSTOM_BADPUT_EVENT", name=" de\u0301fi")
    imported([start, line(2, "END_CUSTOM_BADPUT_EVENT", name="d\xe9fi"), line(9, "END_JOB")])
    assert spent(summary()) == {"custom:d\xe9fi": 2, "other": 7}


def test_unknown_fields_are_named():
    assert 'Ignored the fields "loss"' in imported([line(0, "START_STEP", 1, loss=2)])


def test_importing_twice_changes_nothing():
    imported(restarted())
    before = files()
    assert "Imported 0 events" in imported(_SAVED["zones"](shuffled(restarted())))
    assert files() == before


@pytest.mark.parametrize(
    "parts", [((0, 150), (0, 283)), ((0, 220), (90, 283)), ((151, 283), (0, 151))], ids=str
)
def test_overlapping_files_count_once(parts):
    for low, high in parts:
        imported(restarted()[low:high])
    assert files() == importer.convert(as_bytes(restarted()), "job")


_BAD = {
    b'{"time": 1, "event": "START_STPE"}': "did you mean START_STEP",
    b'{"event": "START_STEP"}': '"time" is missing',
    b'{"time": 1}': '"event" is missing',
    b'{"time": "yesterday", "event": "END_JOB"}': "RFC 3339",
    b'{"time": "2026-02-30T00:00:00Z", "event": "END_JOB"}': "day",
    b'{"time": 1767225600000, "event": "END_JOB"}': "counts seconds",
    b'{"time": NaN, "event": "END_JOB"}': '"time"',
    b'{"time": true, "event": "END_JOB"}': '"time"',
    b'{"time": 1, "event": "START_STEP", "step": 1.5}': '"step" must be a whole number',
    b'{"time": 1, "event": "START_STEP", "step": 1e30}': '"step" must be from',
    b'{"time": 1, "event": "START_STEP", "rank": -1}': '"rank"',
    b'{"time": 1, "event": "START_STEP", "host": ["a"]}': '"host" must be text',
    b'{"time": 1, "event": "END_STEP", "values": {"loss": "low"}}': '"loss" must be a number',
    b'{"time": 1, "event": "\\u001b[2J"}': "\\u001b",
    b'{"time": 1, "event": "END_JOB"': "not valid JSON",
    b'{"time": 1, "event": "END_JOB"} {}': "not valid JSON",
    b'{"time": 1, "event": "EXIT", "details": {"signal": 143}}': '"signal" cannot be 143',
    b'{"time": 1, "event": "EXIT", "details": {"reason": 15}}': '"reason" cannot be 15',
    b'{"time": 1, "event": "EXIT", "metadata": {"a": ' + b"[" * 70 + b"]" * 70 + b"}}": "nesting",
    b"[1]": "not a JSON object",
    b'{"host": "\xe9"}': "not UTF-8",
    b'{"a": "' + b"x" * 2**20 + b'"}': "1 MiB",
    b'{"a": ' + b"[" * 100_000: "nesting",
}


@pytest.mark.parametrize(("bad", "cause"), _BAD.items(), ids=range(len(_BAD)))
def test_a_bad_line_is_named_and_nothing_is_imported(bad, cause):
    good = as_bytes(restarted()[:2])
    message = imported(good + b"\n" + bad + b"\n" + good, status=2)
    assert "line 4:" in message and cause in message and "\x1b" not in message
    assert not Path("runs").exists()


class _Endless(io.RawIOBase):
    def __init__(self, start, piece):
        self.data, self.piece, self.given = start, piece, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        while len(self.data) < len(buffer):
            self.data += self.piece
        buffer[:], self.data = self.data[: len(buffer)], self.data[len(buffer) :]
        self.given += len(buffer)
        return len(buffer)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("start", "byte"), [(b'{"a": "', b"x"), (b'[{"a": "', b"x"), (b"[[", b"["), (b" ", b" ")]
)
def test_an_endless_line_is_refused_without_reading_on(pack, start, byte):
    stream = _Endless(pack(start), pack(byte * 65536))
    with pytest.raises(JournalError, match=r"line 1: .*(1 MiB|nesting)"):
        importer.read([("endless", io.BufferedReader(stream))])
    assert stream.given < 4 << 20


def test_a_cut_gzip_an_empty_file_and_a_missing_one_are_refused():
    assert "cut short" in imported(gzip.compress(as_bytes(restarted()))[:-30], status=2)
    assert "cut short" in imported(json.dumps(restarted())[:-1].encode(), status=2)
    assert "no events" in imported(b"\n", status=2)
    assert "No such file" in invoke("import", "absent", "--into", "runs/job", status=2).output
    assert not Path("runs").exists()


def test_a_full_disk_leaves_the_run_as_it_was(monkeypatch):
    imported(restarted()[:50])
    before, create, calls = files(), Directory.create, iter([False, True])

    def failing(self, name, data):
        if next(calls, False):
            raise OSError(28, "No space left on device")
        create(self, name, data)

    monkeypatch.setattr(Directory, "create", failing)
    assert "No space left" in imported(restarted(), status=2)
    assert files() == before


def test_lines_of_several_runs_need_a_choice():
    lines = [x | {"run": "a"} for x in restarted()] + steps(0, 1, 3, run="b")
    assert "--run" in imported(lines, status=2)
    imported(lines, "runs/job", "--run", "b")
    assert summary()["elapsed_seconds"] == 3


@pytest.mark.slow
def test_many_ranks_from_standard_input_give_findings():
    data = gzip.compress(as_bytes(shuffled(pretraining(8, 240))))
    invoke("import", "-", "--into", "runs/job", input=data)
    crashes = [f for f in summary()["findings"] if f["kind"] == "crash"]
    assert (crashes[0]["rank"], crashes[0]["host"]) == (5, "gpu-01")


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
_DETAILS = ["id", "seconds", "events", "type", "signal", "code", "stacks", "counters", "follows"]
_DETAILS += ["message", "traceback", "phase", "step", "actor", "reason", "clock_shift_ns", "fatal"]
_OURS = ["time", "event", "step", "name", "rank", "role", "host", "world_size", "thread", "run"]
_OURS += ["values", "details", "metadata", "seconds", "header", "remains", "seq"]
_THEIRS = ["step_start_time", "step_count", "job_start_time", "data_loading_end_time", "step"]
_THEIRS += ["custom_badput_event_start_time", "custom_badput_event_type", "tpu_init_start_time"]
_THEIRS += ["checkpoint_manager_start_time", "checkpoint_manager_duration_secs"]
_LINES = st.builds(
    lambda *parts: {key: value for part in parts for key, value in part.items()},
    st.fixed_dictionaries(
        {
            "time": st.integers(0, 9999),
            "event": st.sampled_from([event.name for event in Event]),
            "seconds": st.just(1),
            "rank": st.integers(0, 1),
            "details": st.dictionaries(st.sampled_from(_DETAILS), _JSON, max_size=4),
        }
    ),
    st.sampled_from([{}, {"process": "0-a", "seq": 1}]),
    st.dictionaries(st.sampled_from(_OURS), _JSON, max_size=1),
)
_ENTRIES = st.dictionaries(st.sampled_from(_THEIRS), st.integers(0, 9) | _JSON).map(
    lambda payload: {"jsonPayload": {"event_type": "restore", **payload}}
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(_LINES, max_size=6).map(as_bytes)
    | st.lists(_ENTRIES, max_size=4).map(lambda entries: json.dumps(entries).encode())
    | st.binary()
)
def test_any_file_is_refused_or_can_be_reported(tmp_path_factory, data):
    try:
        journals = importer.convert(data)
    except JournalError:
        return
    run_dir = tmp_path_factory.mktemp("fuzz")
    for name, content in journals.items():
        (run_dir / name).write_bytes(content)
    assert 0 <= summary(run_dir)["goodput"] <= 1
    invoke("report", run_dir)
    for kind in ("jsonl", "trace"):
        invoke("export", run_dir, "--format", kind)


@pytest.mark.parametrize("last", [120, 200])
def test_attempts_on_hosts_whose_clocks_differ_are_not_shuffled_together(last):
    # The second host is 60 s behind, so its attempt seems to begin before the first has died.
    first = [line(0, "START_JOB", host="a"), *steps(0, 1, 100, host="a")]
    second = [line(50, "START_JOB", host="b"), *steps(50, 81, last, host="b")]
    second.append(line(last - 30, "END_JOB", host="b"))
    imported(shuffled(first + second))
    report = summary()
    assert spent(report) == {"productive": last, "wasted_progress": 20}
    attempts = [(a["host"], a["last_step"], a["outcome"]) for a in report["attempts"]]
    assert attempts == [("a", 100, "killed"), ("b", last, "completed")]
    (warning,) = report["warnings"]
    assert "Clock skew" in warning

    for part in (second, first, first + second):
        imported(part, "parts/job")
    assert summary("parts/job") == report


def test_two_hosts_that_claim_one_rank_at_one_instant_both_keep_their_events():
    lines = [line(0, "START_JOB", host=host) for host in "ab"]
    lines += [*steps(0, 1, 3, host="a"), *steps(0, 11, 13, host="b")]
    imported(lines)
    assert len(events()) == len(lines)
    assert "Imported 0 events" in imported(lines)
    assert "two processes claimed one rank" in summary()["warnings"][0]


@pytest.mark.parametrize("given", [15, 15.0, "15", -15, "SIGTERM", " term ", "sigterm"])
def test_a_signal_may_be_given_by_number_or_by_name(given):
    imported([line(0, "START_JOB"), line(5, "EXIT", details={"signal": given})])
    exit_ = list(recorders.read_entries("runs/job"))[-1][1]
    assert exit_.details == {"signal": "SIGTERM"}
    assert summary()["attempts"][0]["outcome"] == "terminated"


def test_warnings_and_capacity_keep_their_details():
    details = [{"message": "Steps may be merged."}, {"accelerators": "64", "slices": 2}]
    imported([line(0, "WARNING", details=details[0]), line(1, "CAPACITY", details=details[1])])
    found = [entry.details for _, entry in recorders.read_entries("runs/job")]
    assert found == [details[0], {"accelerators": 64, "slices": 2}]


def test_an_imported_journal_says_so_in_its_origin_and_has_no_process_start_id():
    imported(restarted())
    headers = [process.timeline.header for process in Run("runs/job").refresh().processes]
    assert {(header.origin, header.birth) for header in headers} == {("imported: counted", "")}


def test_a_journal_that_the_first_release_imported_can_still_be_added_to():
    imported(restarted()[:50])
    (path,) = Path("runs/job").iterdir()
    data = path.read_bytes()
    first = format.frame_at(data, 0)
    header = json.loads(first.payload)
    header["birth"] = header.pop("origin")
    path.write_bytes(format.frame(format.HEADER, json.dumps(header).encode()) + data[first.end :])
    imported(restarted())
    assert files() == importer.convert(as_bytes(restarted()), "job")


_STAGES = [
    line(0, "START_JOB"),
    line(0, "START_STEP", 1),
    line(1, "PAUSE_STEP"),
    line(1, "START_EVALUATION"),
    line(2, "END_EVALUATION"),
    line(2, "START_STEP", 1),
    line(3, "END_STEP", 1),
    line(3, "RESET_STEPS"),
    line(3, "START_STEP", 0),
    line(4, "END_STEP", 0),
    line(4, "END_JOB"),
    line(4, "RESUME_JOB"),
    line(4, "START_CHECKPOINT_SAVE"),
    line(5, "END_CHECKPOINT_SAVE"),
    line(5, "END_JOB"),
]


def test_a_pause_a_reset_and_a_resume_keep_their_place_within_an_instant():
    imported(shuffled(_STAGES))
    assert events() == [item["event"] for item in _STAGES]
