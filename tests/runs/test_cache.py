"""The cache of results, through `report` and `fleet`: it spares readings and changes no answer."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import recorders
from recorders import Event, Job, measurement
from recorders.job.slurm import lookup
from recorders.journal import host
from recorders.runs import checksums
from recorders.runs.cache import codec, conditions, files
from recorders.runs.fleet import run_facts
from recorders.runs.period import Period
from recorders.runs.reader import Question, Reader
from recorders.runs.run import Run
from tests.job.test_slurm_shapes import accounted, slurm  # noqa: F401
from tests.support import recording
from tests.support.jsonl_runs import NASTY, T0, imported, invoke, line, restarted, steps, summary
from tests.support.scripted import SECOND, Script, make_header, write_run


@pytest.fixture
def readings(monkeypatch):
    """The names of the runs whose journals have been read."""
    names = []
    refresh = Run.refresh

    def counted(run, *args):
        refresh(run, *args)
        names.extend([run.name] if run.processes else [])
        return run

    monkeypatch.setattr(Run, "refresh", counted)
    return names


@pytest.fixture
def job():
    failure = line(100, "FAILURE", details={"type": "KeyError", "message": NASTY})
    lines = [*restarted(metadata={"team": NASTY, "sizes": [1, {"a": None}]}), failure]
    imported(sorted(lines, key=lambda item: item["time"]))


def cache_files():
    return sorted(Path(os.environ["RECORDERS_CACHE_DIR"]).glob("*"))


def fleet(*args):
    return json.loads(invoke("fleet", "runs", "--json", *args).stdout)


def killed(job=None, run_dir="runs/job", **header_fields):
    """Writes a process that took ten steps of a second, and left no word of its end."""
    script = Script(make_header(job or Job("job"), **header_fields)).record(Event.START_JOB)
    for step in range(10):
        script.record(Event.START_STEP, step)
        script.now += SECOND
        script.record(Event.END_STEP, step)
    write_run([script], run_dir)


@pytest.mark.parametrize(
    "command",
    [
        ("report", "runs/job"),
        ("report", "runs/job", "--json"),
        ("report", "runs", "--group-by", "team"),
        ("fleet", "runs", "--json"),
    ],
    ids=" ".join,
)
def test_a_second_report_prints_the_same_and_reads_no_journal(job, readings, command):
    first = invoke(*command).stdout
    assert (invoke(*command).stdout, readings) == (first, ["job"])
    assert (invoke(*command, "--no-cache").stdout, readings) == (first, ["job", "job"])


def test_after_json_a_large_run_is_not_read_again_for_the_terminal(job, readings, monkeypatch):
    monkeypatch.setattr("recorders.cli.report._MANY_PROCESSES", 2)
    summary()
    printed = invoke("report", "runs/job").stdout
    assert readings == ["job"]
    assert printed == invoke("report", "runs/job", "--no-cache").stdout


def test_no_cache_and_the_library_write_nothing(job):
    summary("runs/job", "--no-cache")
    recorders.summarize("runs/job")
    assert cache_files() == []


def test_a_result_comes_back_with_its_types(job):
    run = Run("runs/job").refresh()
    for result in (run.summary(), run_facts(run, Period()), {1: (float("inf"), [True, "\ud800"])}):
        assert codec.decode(codec.encode(result)) == result


@pytest.mark.parametrize(
    "name", ["subprocess:Popen", "recorders.summary.run:dataclass", "recorders.runs.reader:Reader"]
)
def test_nothing_but_a_result_is_built_from_a_file(name):
    with pytest.raises(ValueError):
        codec.decode(json.dumps({name: []}).encode())


@pytest.mark.parametrize(
    "options",
    [
        ("--since", T0 + 50),
        ("--until", T0 + 50),
        ("--exclude", T0 + 100, T0 + 130),
        ("--price-per-hour", 3),
    ],
    ids=lambda options: options[0],
)
def test_each_option_has_its_own_answer(job, readings, options):
    plain = summary()
    changed = summary("runs/job", *options)
    assert changed != plain
    assert (summary(), summary("runs/job", *options), len(readings)) == (plain, changed, 2)


def test_an_earlier_run_is_not_answered_with_the_latest(job):
    summary()
    assert "fewer than 1 earlier" in invoke("report", "runs/job", "--earlier", 1, status=2).output


def test_a_moving_window_reads_only_the_run_that_it_cuts(readings):
    for name, start in (("before", 0), ("cut", 1000), ("inside", 2000)):
        imported([line(start, "START_JOB"), *steps(start, 1, 50)], f"runs/{name}")
    fleet("--since", T0 + 1010, "--until", "now")
    readings.clear()
    later = fleet("--since", T0 + 1020, "--until", "now")
    assert readings == ["cut"]
    assert later == fleet("--since", T0 + 1020, "--until", "now", "--no-cache")


@pytest.mark.slow
def test_any_window_gives_the_same_with_and_without_the_cache(job):
    chance = random.Random(0)
    moments = [T0 + seconds for seconds in (-900, -5, -0.5, 0, 40, 110, 170, 170.5, 175, 900)]
    for _ in range(25):
        since, until = sorted(chance.sample(moments, 2))
        options = [("--since", since), ("--until", until), ("--exclude", since, until)]
        words = [word for option in chance.sample(options, chance.randint(1, 2)) for word in option]
        assert fleet(*words) == fleet(*words, "--no-cache")
        assert summary("runs/job", *words) == summary("runs/job", *words, "--no-cache")


def test_a_new_attempt_is_seen(job):
    summary()
    killed(offset_ns=(T0 + 500) * SECOND)
    assert summary()["outcome"] == "killed"


def test_a_change_that_keeps_a_files_size_and_time_is_seen(job):
    path = max(Path("runs/job").iterdir(), key=lambda path: path.stat().st_size)
    before = path.stat()
    assert not summary()["warnings"]
    # The file system's clock may tick more slowly than a report runs.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes()[:-20] + bytes(20))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "damaged" in summary()["warnings"][0]


def test_an_edit_to_our_code_empties_the_cache(job, readings, monkeypatch, tmp_path):
    monkeypatch.setattr(checksums, "_PACKAGE", tmp_path)
    monkeypatch.setattr(files, "code_checksum", checksums.code_checksum.__wrapped__)
    monkeypatch.setattr(files, "_software", files._software.__wrapped__)
    for source in ("LIMIT = 1", "LIMIT = 1", "LIMIT = 2"):
        Path("rule.py").write_text(source)
        summary()
    assert len(readings) == 2


def test_a_running_job_is_read_each_time_and_its_finished_neighbour_once(job, readings):
    recording.start(run="live")
    recording.train(range(3))
    fleet()
    fleet()
    assert sorted(readings) == ["job", "live", "live"]


def test_a_process_that_has_a_ring_and_no_journal_yet_is_seen(job):
    assert summary()["outcome"] == "completed"
    reader = Reader(cache=files.Cache())
    question = Question(reduce=run_facts, period=Period())
    reader.open("runs/job", lambda *_: None).answer(question)
    source = reader.open("runs/job", lambda *_: None)
    assert source.look_up(question)
    recording.start()
    measurement.record(Event.START_JOB)
    assert source.look_up(question) is None


def test_a_silent_process_counts_as_dead_only_on_hosts_that_cannot_see_it(readings, monkeypatch):
    """This process plays a rank that is hung, and has been silent for long."""
    own_clock = host.clock()
    birth = host.process_start_id(os.getpid())
    killed(Job("job", pid=os.getpid()), clock=own_clock, birth=birth, silence_seconds=30)
    monkeypatch.setattr(conditions, "_this_host", conditions._this_host.__wrapped__)
    outcomes = []
    for clock in ("login-1", "login-2", own_clock):
        monkeypatch.setattr(host, "clock", lambda clock=clock: clock)
        outcomes.append(summary()["outcome"])
    assert (outcomes, len(readings)) == (["killed", "killed", "running"], 2)


def test_a_death_that_only_its_own_host_has_seen_is_not_told_to_another(monkeypatch):
    birth = host.process_start_id(os.getpid()) + "0"
    offset_ns = time.time_ns() - 20 * SECOND
    job = Job("job", pid=os.getpid())
    killed(job, clock=host.clock(), birth=birth, silence_seconds=3600, offset_ns=offset_ns)
    monkeypatch.setattr(conditions, "_this_host", conditions._this_host.__wrapped__)
    assert summary()["outcome"] == "killed" and cache_files()
    monkeypatch.setattr(host, "clock", lambda: "login-1")
    assert summary()["outcome"] == "running"


def test_slurm_is_asked_again_until_it_has_recorded_the_end(slurm, readings):  # noqa: F811
    killed(Job("job", host="n1", job_id="slurm://7", variables={"SLURM_STEP_NODELIST": "n1"}))

    def reason():
        lookup._answers.clear()
        Path("calls").write_text("")
        found = summary()["attempts"][0]["reason"]
        return found, len(readings), "sacct" in Path("calls").read_text()

    slurm(sacct=[accounted(state="RUNNING", start=T0, end=0)])
    assert [reason(), reason()] == [(None, 1, True), (None, 1, True)]
    slurm(sacct=[accounted(state="PREEMPTED", start=T0, end=T0 + 10)])
    assert [reason(), reason()] == [("preempted", 2, True), ("preempted", 2, False)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"170.0", b"171.0"),
        lambda data: random.Random(0).randbytes(len(data)),
    ],
    ids=["empty", "cut", "a wrong digit", "noise"],
)
def test_a_damaged_cache_is_passed_over_and_mended(job, readings, damage):
    expected = summary()
    (path,) = cache_files()
    path.write_bytes(damage(path.read_bytes()))
    assert ([summary(), summary()], len(readings)) == ([expected, expected], 2)


def test_a_cache_that_cannot_be_written_goes_unmentioned(job, monkeypatch):
    expected = invoke("report", "runs/job").output
    monkeypatch.setenv("RECORDERS_CACHE_DIR", os.devnull)
    assert invoke("report", "runs/job").output == expected


def test_the_cache_is_private_and_outside_the_run(job, monkeypatch, tmp_path):
    monkeypatch.delenv("RECORDERS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    before = set(Path("runs").rglob("*"))
    summary()
    modes = [path.stat().st_mode & 0o777 for path in sorted(Path("xdg").rglob("*"))]
    assert (modes, set(Path("runs").rglob("*"))) == ([0o700, 0o600], before)


def test_the_least_recently_used_runs_go_when_the_cache_is_full(readings, monkeypatch):
    for name in "abc":
        killed(run_dir=f"runs/{name}")
    summary("runs/a")
    summary("runs/b")
    used_bytes = sum(max(4096, path.stat().st_size) for path in cache_files())
    monkeypatch.setattr(files, "MAX_BYTES", used_bytes + 1000)
    (cache_files()[0].parent / "notes.txt").write_text("The user's own.")
    for path in cache_files():
        os.utime(path, (T0, T0))
    for name in "acacb":
        summary(f"runs/{name}")
    assert (readings, len(cache_files())) == (list("abcb"), 3)


def test_readers_that_share_a_cache_all_get_their_own_answers(job):
    def length(seconds):
        question = Question(reduce=run_facts, period=Period(until=T0 + seconds))
        facts = Reader(cache=files.Cache()).open("runs/job", lambda *_: None).answer(question)
        return facts.end - facts.start

    lengths = [10, 20, 30, 40] * 10
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(length, lengths)) == lengths
    assert len(cache_files()) == 1


def test_read_all_passes_the_cache_over(job, readings):
    assert summary() == summary("runs/job", "--read-all")
    assert len(readings) == 2
