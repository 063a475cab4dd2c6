"""A reader trusts each rollup of its own version, so what a rollup holds changes only with it."""

import hashlib
import json

import pytest

from tests.compatibility.frames import rollups_of

#: By ROLLUP_VERSION and the state's REVISION. Add a line for a new one, and change no old one.
DIGESTS = {
    (1, 1): "2fde2228bcc274f1427b26b603ae552a0b27fc0071726790bea857a3e6c9a2aa",
    (1, 2): "c12ef53af270e1d3fb3a59727c74afc3cbc1c8c1892039a125f1ed11e70d6716",
    (1, 3): "48df02fd096ca30493f4063b095583df754acab7c534671a9c9a5e0ea0d22c54",
    (1, 4): "3dad56c20b5ef4fb22603c6b8e747e1ecdab2c0f93acdb958a16425802b82a75",
}
EPOCH = 1_767_225_600


def fixed_history():
    """One process with phases, sections, a call, a stall, a rollback, a reset and a failure."""
    events = []
    now = EPOCH

    def record(event, then_wait=0, **fields):
        nonlocal now
        events.append({"time": now, "event": event, **fields})
        now += then_wait

    def span(kind, seconds, **fields):
        record(f"START_{kind}", seconds, **fields)
        record(f"END_{kind}", **fields)

    def steps(first, last, seconds=2):
        for step in range(first, last + 1):
            span("DATA_LOADING", 0.5)
            record("START_STEP", seconds + step % 3 / 4, step=step)
            span("SECTION", 0.75, name="forward")
            record("END_STEP", 0.25, step=step, values={"loss": 64 - step / 2, "tokens": 1000})

    record("START_JOB", 1)
    span("ACCELERATOR_INIT", 3)
    span("TRAINING_PREPARATION", 4)
    span("COMPILATION", 9)
    steps(1, 60)
    span("CHECKPOINT_SAVE", 3)
    span("CHECKPOINT_SAVE", 1)
    span("CHECKPOINT_SAVE", 5, thread=1)
    steps(61, 61, seconds=400)
    span("DATA_LOADING", 90)
    steps(62, 70)
    span("CHECKPOINT_RESTORE", 2)
    steps(61, 75)
    span("EVALUATION", 6)
    span("CUSTOM_BADPUT_EVENT", 1.5, name="sdc_check")
    span("CALL", 1, details={"id": 1, "actor": "learner", "endpoint": "train"})
    record("SECTION_TIME", step=75, name="backward", seconds=0.5)
    record("VALUES", step=75, values={"accuracy": 0.75})
    record("END_EVALUATION")
    steps(1, 5)
    record("START_STEP", 1, step=6)
    record("FAILURE", details={"type": "RuntimeError", "message": "lost", "fatal": True})
    record("END_JOB")
    return events


@pytest.mark.slow
def test_what_a_rollup_holds_changes_only_with_its_version(tmp_path):
    rollups = rollups_of(fixed_history(), tmp_path / "run")
    digest = hashlib.sha256()
    for rollup in rollups:
        # A reader takes keys in any order.
        contents = [json.loads(rollup.index), json.loads(rollup.state)]
        digest.update(json.dumps(contents, sort_keys=True).encode() + rollup.columns)
    version = (rollups[-1].version, json.loads(rollups[-1].state)["revision"])
    assert digest.hexdigest() == DIGESTS.get(version), (
        f"The rollups differ from those pinned for version {version}. If that is meant, raise "
        f"REVISION in state.py, extend its migration, and add {digest.hexdigest()} to DIGESTS."
    )
