"""`import` and `compact` take turns in a local S3 server (moto) and a local GCS emulator."""

import pytest

import recorders
from recorders.journal.markers import marked_busy
from recorders.journal.stores import open_store
from tests.journal.test_object_storage import server, store  # noqa: F401
from tests.support.compacted_runs import compact, stored
from tests.support.jsonl_runs import imported
from tests.support.scripted import EPOCH_SECONDS

pytestmark = pytest.mark.slow


def test_each_refuses_while_the_other_is_at_work_and_leaves_no_marker(store):  # noqa: F811
    run = f"{store.dir}/job"
    lines = [{"time": EPOCH_SECONDS + n, "event": "START_STEP", "step": n} for n in range(300)]
    imported(lines[100:], run)
    with marked_busy(open_store(run), "import"):
        assert "`recorders import` is at work" in compact(run, status=1)["errors"][0]
    assert compact(run)["rewritten"] == 1
    with marked_busy(open_store(run), "compact"):
        assert "`recorders compact` is at work" in imported(lines, run, status=2)
    imported(lines, run)
    steps = [entry.step for _, entry in recorders.read_entries(run) if entry.step is not None]
    assert steps == list(range(300)) and len(stored(run)) == 1
