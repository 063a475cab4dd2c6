"""`recorders compact` changes nothing that a reader sees, whatever else is going on."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import recorders
from recorders import Event, JournalError, measurement
from recorders.cli import compact as compact_command
from recorders.journal import file_names, format
from recorders.journal.compacted import local_files, rewrite
from recorders.journal.stores import open_store
from recorders.journal.stores.base import Vanished
from recorders.journal.stores.local import Directory
from recorders.journal.stores.segments import Segment
from recorders.runs import compact as compacting
from recorders.runs.run import Run
from tests.support import eventually
from tests.support.compacted_runs import (
    attempt,
    compact,
    contents,
    journal,
    killed_at_each_step,
    stored,
    summary,
    write,
)
from tests.support.jsonl_runs import invoke
from tests.support.scripted import EPOCH_SECONDS

RUN = "runs/job"
SCRIPT = attempt(range(400), is_killed=True)
NAME, DATA = journal(SCRIPT)
HALF = format.next_frame(DATA, len(DATA) // 2).start
layouts = pytest.mark.parametrize("segments", [0, 3], ids=["whole", "segments"])


def as_listed(run_dir=RUN):
    store = open_store(run_dir).stored
    return rewrite.StoredJournal(store, NAME, rewrite.files_by_journal(store.files())[NAME])


def is_compact(run_dir=RUN):
    return as_listed(run_dir).is_compact


@layouts
def test_the_run_is_five_times_smaller_and_its_export_and_summary_are_the_same(segments):
    write(RUN, SCRIPT, attempt(range(350, 600), start_s=1000), segments=segments)
    before = (invoke("export", RUN).stdout, summary(RUN), contents(RUN))
    size_before = sum(stored(RUN).values())
    result = compact(RUN)
    assert (invoke("export", RUN).stdout, summary(RUN), contents(RUN)) == before
    assert (result["bytes_before"], result["rewritten"]) == (size_before, 2)
    assert result["bytes_after"] == sum(stored(RUN).values()) < size_before / 5
    assert len(os.listdir(RUN)) == 4


def test_a_second_compaction_touches_nothing():
    compact(write(RUN, SCRIPT))
    versions = open_store(RUN).versions()
    assert "nothing to compact" in invoke("compact", RUN).stdout
    assert open_store(RUN).versions() == versions


def test_a_dry_run_gives_the_real_sizes_and_writes_nothing():
    versions = open_store(write(RUN, SCRIPT)).versions()
    predicted = compact(RUN, "--dry-run")
    assert "Would save" in invoke("compact", RUN, "--dry-run").stdout
    assert open_store(RUN).versions() == versions
    assert compact(RUN) == predicted


def test_in_a_directory_of_runs_a_bad_one_holds_up_no_other():
    write("runs/good", SCRIPT)
    write("runs/bad", SCRIPT)
    Path("runs/bad", NAME).write_bytes(format.frame(format.HEADER, b'{"format": 999}') * 99)
    Path("runs/notes").mkdir()
    result = invoke("compact", "runs", status=1)
    assert "good: compacted 1 journal" in result.stdout and "times smaller" in result.stdout
    assert "Upgrade recorders" in result.stderr and "notes" not in result.output
    assert is_compact("runs/good") and list(stored("runs/bad")) == [NAME]


def test_runs_in_folders_are_compacted_and_those_in_hidden_ones_are_not():
    for run_dir in ("runs/top", "runs/vision/deep", "runs/.trash/old"):
        write(run_dir, SCRIPT)
    invoke("compact", "runs")
    assert is_compact("runs/top") and is_compact("runs/vision/deep")
    assert not is_compact("runs/.trash/old")


def test_a_directory_without_runs_is_refused():
    assert "There is no journal" in invoke("compact", ".", status=2).output


def test_damage_unknown_frames_tails_and_stacks_are_all_kept():
    stem = NAME.removesuffix(file_names.JOURNAL)
    unknown = format.frame(format.MAGIC + b"?", b"from a later release")
    files = {
        NAME: b"torn" + DATA[9:HALF] + unknown + os.urandom(99) + DATA[HALF + 5 : -7],
        f"{stem}.99999.tail": DATA[:3000],
        f"{stem}.stacks": b"Fatal Python error: Aborted\n",
        f"{NAME}.bak": b"a user's own",
    }
    for name, data in files.items():
        open_store(RUN).create(name, data)
    before = summary(RUN)
    assert compact(RUN)["rewritten"] == 1
    assert contents(RUN) == files and summary(RUN) == before and before["warnings"]


def test_a_journal_with_a_missing_segment_is_left_for_that_to_arrive():
    write(RUN, SCRIPT, segments=3)
    Path(RUN, Segment(len(DATA) // 3, 2 * len(DATA) // 3).name_in(NAME)).unlink()
    before = stored(RUN)
    assert "lack the bytes" in compact(RUN, status=1)["errors"][0]
    assert stored(RUN) == before


@layouts
def test_new_files_have_the_permissions_of_the_old(segments):
    write(RUN, SCRIPT, segments=segments)
    for path in Path(RUN).iterdir():
        path.chmod(0o640)
        if not os.geteuid():
            os.chown(path, 1234, 5678)
    before = path.stat()
    compact(RUN)
    for after in map(Path.stat, Path(RUN).iterdir()):
        assert after.st_mode == before.st_mode
        assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)


def test_a_journal_whose_permissions_cannot_be_kept_is_left(monkeypatch):
    Path(write(RUN, SCRIPT), NAME).chmod(0o640)
    monkeypatch.setattr(shutil, "copystat", lambda *_: None)
    assert "as its owner" in compact(RUN, status=1)["errors"][0]
    assert os.listdir(RUN) == [NAME]


def test_nothing_is_replaced_by_data_that_does_not_decode_to_the_original(monkeypatch):
    write(RUN, SCRIPT)
    monkeypatch.setattr("recorders.journal.compacted.chunks._read_array", lambda *_: b"")
    assert compact(RUN, status=1)["errors"] and stored(RUN) == {NAME: len(DATA)}


def test_nothing_is_replaced_by_data_that_was_stored_wrongly(monkeypatch):
    write(RUN, SCRIPT)
    create = local_files.LocalFiles.create
    monkeypatch.setattr(
        local_files.LocalFiles, "create", lambda self, name, data: create(self, name, data[::-1])
    )
    assert "did not read back" in compact(RUN, status=1)["errors"][0]
    assert stored(RUN) == {NAME: len(DATA)}


def test_without_the_right_to_delete_no_copies_pile_up(monkeypatch):
    def refuse(*_):
        raise PermissionError("forbidden")

    write(RUN, SCRIPT, segments=3)
    monkeypatch.setattr(Directory, "delete", refuse)
    for _ in range(2):
        assert "forbidden" in compact(RUN, status=1)["errors"][0]
        assert len(stored(RUN)) == 3 + 2 and contents(RUN) == {NAME: DATA}


def test_a_read_past_the_end_does_not_list_the_run_again(monkeypatch):
    store = open_store(write(RUN, SCRIPT))
    store.files()
    monkeypatch.delattr(Directory, "files")
    assert store.read(NAME, 0, 10**7) == DATA


def test_a_run_that_was_copied_without_its_data_files_is_refused():
    compact(write(RUN, SCRIPT))
    next(Path(RUN).glob("*.compact")).unlink()
    with pytest.raises(JournalError, match="Copy all of a run's files together"):
        recorders.summarize(RUN)


def test_a_data_file_that_was_cut_is_reported_as_damage():
    compact(write(RUN, SCRIPT))
    path = next(Path(RUN).glob("*.compact"))
    path.write_bytes(path.read_bytes()[:-500])
    damaged = recorders.summarize(RUN)
    assert 200 < damaged.last_step < 399 and "damaged or cut" in damaged.warnings[0]


@layouts
def test_a_reader_carries_on_from_a_listing_that_compaction_has_overtaken(segments):
    store = open_store(write(RUN, SCRIPT, segments=segments))
    stores = [store, open_store(RUN), open_store(RUN)]
    assert all(each.files() == {NAME: len(DATA)} for each in stores)
    compact(RUN)
    for each, (offset, size) in zip(stores, [(0, 96), (0, 4096), (HALF, 999)], strict=True):
        assert each.read(NAME, offset, size) == DATA[offset : offset + size]


def test_a_listing_that_compaction_overtakes_half_way_still_has_the_journal(monkeypatch):
    write(RUN, SCRIPT, segments=3)
    list_entries = Directory._entries

    def overtaken(directory):
        entries = list_entries(directory)
        monkeypatch.setattr(Directory, "_entries", list_entries)
        compact(RUN)
        return entries

    monkeypatch.setattr(Directory, "_entries", overtaken)
    assert open_store(RUN).files() == {NAME: len(DATA)}


@pytest.mark.parametrize("overtaken_listing", [0, 1])
def test_a_listing_in_pages_that_compaction_overtakes_has_the_whole_journal(
    overtaken_listing, monkeypatch
):
    write(RUN, SCRIPT, segments=3)
    list_files = Directory.files
    listings = itertools.count()

    def in_pages(directory, prefix=""):
        listing = list_files(directory, prefix)
        if next(listings) != overtaken_listing:
            return listing
        monkeypatch.setattr(Directory, "files", list_files)
        compact(RUN)
        first_page = dict(sorted(listing.items())[:2])
        last = max(first_page)
        return first_page | {name: size for name, size in stored(RUN).items() if name > last}

    monkeypatch.setattr("recorders.journal.stores.compacted._PAGE_FILES", 2)
    monkeypatch.setattr(Directory, "files", in_pages)
    assert contents(RUN) == {NAME: DATA} and is_compact()


def test_a_drop_that_makes_a_run_larger_says_so():
    result = compacting.Compaction(
        location=RUN, bytes_before=900, bytes_after=990, rewritten=1, dropped_events=20
    )
    assert "take more room" in compact_command._describe(result, dry_run=True)


@layouts
def test_a_watcher_keeps_its_place_and_its_answers(segments):
    write(RUN, SCRIPT, segments=segments)
    window = (EPOCH_SECONDS + 50.5, EPOCH_SECONDS + 99.5)
    expected = summary(RUN, *window)
    run = Run(RUN).refresh()
    (process,) = run.processes
    compact(RUN)
    assert run.summary(*window).to_dict() == expected
    assert run.refresh().processes == [process]


def test_a_job_resumes_on_compacted_attempts_and_its_own_journal_is_left():
    for first in (0, 500):
        with measurement.initialize(run="job") as running:
            for step in range(first, first + 500):
                measurement.record(Event.START_STEP, step)
            if first:
                eventually(lambda: running.summary().whole_run)
                eventually(lambda: len(rewrite.files_by_journal(stored(RUN))) == 2)
                result = compact(RUN)
                assert result["running"] and not result["rewritten"]
        if not first:
            # This process lives on, so a reader must be told that its job will not.
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("recorders.journal.host.process_state", lambda *_: "dead")
                assert compact(RUN)["rewritten"] == 1
    assert running.summary().kept_steps == recorders.summarize(RUN).kept_steps == 1000


def half_written():
    """Return the open journal of a process that a reader takes for dead."""
    appender = Directory(RUN).appender(NAME)
    appender.append(DATA[:HALF])
    return appender


def test_a_writer_that_was_taken_for_dead_loses_nothing_and_is_compacted_again():
    appender = half_written()
    compact(RUN)
    with pytest.raises(Vanished):
        appender.append(DATA[HALF:])
    appender.close(0)
    appender = Directory(RUN).appender(NAME, again=True)
    appender.append(DATA[HALF:])
    appender.close(0)
    assert contents(RUN) == {NAME: DATA} and not is_compact()
    compact(RUN)
    assert contents(RUN) == {NAME: DATA} and is_compact()


@pytest.mark.parametrize("moment", ["before the last check", "just before the rename"])
def test_a_write_during_compaction_is_kept(moment, monkeypatch):
    appender = half_written()
    replace = os.replace

    def write_then_replace(source, target):
        if target.endswith(".compact" if moment == "before the last check" else ".journal"):
            appender.append(DATA[HALF:])
        replace(source, target)

    monkeypatch.setattr(os, "replace", write_then_replace)
    monkeypatch.setattr(local_files, "CHECK_SECONDS", 0)
    compact(RUN)
    appender.close(0)
    assert contents(RUN) == {NAME: DATA}


def test_an_uploader_that_was_cut_off_may_merge_and_add_segments_afterwards():
    store = open_store(RUN)
    store.create(Segment(0, HALF).name_in(NAME), DATA[:HALF])
    compact(RUN)
    store.create(Segment(100, len(DATA)).name_in(NAME), DATA[100:])
    assert contents(RUN) == {NAME: DATA}
    compact(RUN)
    assert contents(RUN) == {NAME: DATA} and is_compact()


@pytest.mark.slow
def test_a_real_job_that_was_suspended_and_compacted_loses_no_step(monkeypatch):
    source = """if True:
        import sys
        from recorders import Event, measurement
        measurement.initialize(run="job", drain_seconds=0.05)
        for first in (0, 1000):
            for step in range(first, first + 1000):
                measurement.record(Event.START_STEP, step)
            sys.stdin.readline()
    """
    job = subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE)
    try:
        eventually(lambda: any(size > 24_000 for size in stored(RUN).values()))
        job.send_signal(signal.SIGSTOP)
        assert compact(RUN)["running"] == 1
        # From another host, neither the process nor its ring can be seen.
        (name,) = rewrite.files_by_journal(stored(RUN))
        monkeypatch.setattr(
            compacting, "_finished_stems", lambda _: {name[: -len(".journal")]: False}
        )
        eventually(lambda: compact(RUN) and stored(RUN)[name] < 1000)
        job.send_signal(signal.SIGCONT)
        job.communicate(b"\n\n", timeout=120)
    finally:
        job.kill()
        job.wait()
    steps = [e.step for _, e in recorders.read_entries(RUN) if e.event is Event.START_STEP]
    assert steps == list(range(2000))
    assert not any("damaged" in warning for warning in recorders.summarize(RUN).warnings)


@pytest.mark.parametrize("segments", [False, True], ids=["whole", "segments"])
def test_a_slow_compaction_cannot_undo_a_later_one_that_holds_more(segments, monkeypatch):
    store = open_store(RUN)
    store.create(Segment(0, HALF).name_in(NAME) if segments else NAME, DATA[:HALF])
    replace = os.replace

    def overtake(source, target):
        if target.endswith(".journal"):
            monkeypatch.setattr(os, "replace", replace)
            compact(RUN)
            if segments:
                store.create(Segment(HALF, len(DATA)).name_in(NAME), DATA[HALF:])
            else:
                with open(Path(RUN, NAME), "ab") as stub:
                    stub.write(DATA[HALF:])
        replace(source, target)

    monkeypatch.setattr(os, "replace", overtake)
    compact(RUN)
    assert contents(RUN) == {NAME: DATA}


@layouts
def test_compactions_that_race_lose_nothing(segments):
    write(RUN, SCRIPT, segments=segments)
    with ThreadPoolExecutor(3) as pool:
        racing = [pool.submit(compacting.compact_run, open_store(RUN)) for _ in range(3)]
        while not all(future.done() for future in racing):
            assert Run(RUN).refresh().summary().last_step == 399
            time.sleep(0.01)
    assert all(future.result() for future in racing) and contents(RUN) == {NAME: DATA}
    compact(RUN)
    assert is_compact()


@pytest.mark.slow
@layouts
def test_sigkill_at_any_step_loses_nothing_and_the_next_compaction_finishes(segments):
    copies = killed_at_each_step(write(RUN, SCRIPT, segments=segments), "copies")
    assert len(copies) > 10
    for copy in copies:
        assert contents(copy) == {NAME: DATA}
        compact(copy)
        assert contents(copy) == {NAME: DATA} and is_compact(copy)
        assert not list(Path(copy).glob(f"{local_files.DRAFTS}/*"))


def test_an_import_can_extend_a_compacted_run():
    lines = [
        {"time": EPOCH_SECONDS + step, "event": "START_STEP", "step": step} for step in range(900)
    ]
    for count in (500, 900):
        Path("input").write_text("\n".join(map(json.dumps, lines[:count])))
        invoke("import", "input", "--into", RUN)
        assert recorders.summarize(RUN).last_step == count - 1
        assert compact(RUN)["rewritten"] == 1 and len(stored(RUN)) == 2
        assert recorders.summarize(RUN).last_step == count - 1
