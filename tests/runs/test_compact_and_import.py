"""`import` and `compact` both replace imported journals, so they take turns."""

import os
from pathlib import Path

import pytest

import recorders
from recorders import JournalError
from recorders.interchange import importer
from recorders.journal import markers
from recorders.journal.compacted import local_files
from recorders.journal.stores import open_store
from recorders.journal.stores.local import Directory
from recorders.runs import compact as compacting
from tests.support import python
from tests.support.compacted_runs import compact, stored
from tests.support.jsonl_runs import imported
from tests.support.scripted import EPOCH_SECONDS

RUN = "runs/job"


def import_steps(steps, status=0):
    lines = [{"time": EPOCH_SECONDS + step, "event": "START_STEP", "step": step} for step in steps]
    return imported(lines, RUN, status=status)


def steps_in_run():
    return [entry.step for _, entry in recorders.read_entries(RUN) if entry.step is not None]


def before_first_call(monkeypatch, owner, name, action, when=lambda *_: True):
    """Run an action just before a call, and return a list that will hold its result."""
    original = getattr(owner, name)
    results = []

    def interrupted(*args):
        if when(*args):
            monkeypatch.setattr(owner, name, original)
            results.append(action())
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    return results


def test_an_import_is_refused_while_its_journal_is_compacted(monkeypatch):
    import_steps(range(200))
    printed = before_first_call(
        monkeypatch,
        os,
        "replace",
        lambda: import_steps(range(300), status=2),
        when=lambda _, target: target.endswith(".journal"),
    )
    assert compact(RUN)["rewritten"] == 1
    assert "`recorders compact` is at work" in printed[0] and steps_in_run() == list(range(200))
    import_steps(range(300))
    assert steps_in_run() == list(range(300)) and len(stored(RUN)) == 1


def test_a_compaction_is_refused_while_an_import_replaces_a_journal(monkeypatch):
    import_steps(range(200))
    results = before_first_call(monkeypatch, importer, "_put", lambda: compact(RUN, status=1))
    import_steps(range(300))
    assert "`recorders import` is at work" in results[0]["errors"][0]
    assert steps_in_run() == list(range(300)) and len(stored(RUN)) == 1


@pytest.mark.parametrize("steps", [range(100, 300), range(200)], ids=["later", "earlier"])
def test_an_import_that_ends_just_after_a_compaction_has_begun_is_kept(steps, monkeypatch):
    import_steps(range(100, 200))
    before_first_call(monkeypatch, compacting, "marked_busy", lambda: import_steps(steps))
    compact(RUN)
    assert steps_in_run() == list(steps)


def test_a_journal_that_an_import_removes_does_not_come_back_from_a_killed_compaction(monkeypatch):
    def killed(*_):
        raise OSError("killed")

    import_steps(range(100, 300))
    monkeypatch.setattr(local_files.LocalFiles, "replace_journal", killed)
    compact(RUN, status=1)
    import_steps(range(300))
    assert steps_in_run() == list(range(300))


def test_a_run_stays_readable_at_each_step_of_deleting_a_compacted_journal(monkeypatch):
    import_steps(range(200))
    compact(RUN)
    store = open_store(RUN)
    (name,) = store.files()
    delete = Directory.delete

    def read_then_delete(directory, file):
        assert steps_in_run() == list(range(200))
        delete(directory, file)

    monkeypatch.setattr(Directory, "delete", read_then_delete)
    store.delete(name)
    assert not stored(RUN)


def test_the_marker_of_a_killed_command_holds_only_for_other_hosts(monkeypatch):
    import_steps(range(200))
    source = """
        import os
        from recorders.journal.markers import marked_busy
        from recorders.journal.stores import open_store
        with marked_busy(open_store("runs/job"), "compact"):
            os._exit(0)
    """
    python(source)
    (marker,) = Path(RUN).glob("busy.*")
    with monkeypatch.context() as patch:
        patch.setattr(markers, "_host_id", lambda: "other")
        with pytest.raises(JournalError, match=f"if it was killed, delete .*{marker.name}"):
            importer.commit([(open_store(RUN), dict.fromkeys(stored(RUN), b""))])
    import_steps(range(300))
    assert steps_in_run() == list(range(300)) and not marker.exists()
