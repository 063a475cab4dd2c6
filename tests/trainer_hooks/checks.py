"""What must hold of the same job under PyTorch, Hugging Face and Lightning."""

from collections import Counter

from tests.trainer_hooks import harness


def outcomes(run=harness.RUN):
    return [attempt.outcome for attempt in harness.summary(run).attempts]


def counts(rank=0, run=harness.RUN):
    return Counter(entry.event.name for entry in harness.entries(rank, run))


def killed_and_resumed(script):
    """The job has twelve steps and saves after the fourth. It dies in the seventh."""
    summary = harness.kill_and_resume(script, "delays", die_at=7)

    assert harness.steps() == [*range(1, 8), *range(5, 13)]
    assert outcomes() == ["killed", "completed"]
    assert (summary.kept_steps, summary.redone_steps, summary.last_step) == (12, 3, 12)
    harness.assert_close(
        summary.seconds, "data_loading", "evaluation", "checkpoint_save", "checkpoint_restore"
    )
    in_steps = ("productive", "wasted_progress", "program_startup")
    assert sum(summary.seconds[name] for name in in_steps) >= harness.spent()["step"]
    assert not summary.warnings
    return summary


def recorded_once(steps, rank=0, run=harness.RUN):
    seen = counts(rank, run)
    assert harness.steps(rank, run) == list(range(1, steps + 1))
    assert (seen["START_JOB"], seen["END_STEP"], seen["END_JOB"]) == (1, steps, 1)
    assert seen["START_DATA_LOADING"] == seen["END_DATA_LOADING"]


def straggler(run=harness.RUN):
    """The rank and phase of the only finding."""
    (finding,) = harness.summary(run).findings
    assert finding.kind == "straggler"
    return finding.rank, finding.phase


def sections(rank=0, run=harness.RUN):
    """Seconds in each section that the host timed."""
    totals = Counter()
    for entry in harness.entries(rank, run):
        sign = {"START_SECTION": -1, "END_SECTION": 1}.get(entry.event.name)
        if sign:
            totals[entry.name] += sign * entry.time_ns
    return Counter({name: ns / 1e9 for name, ns in totals.items()})


def waited_in_sync(rank, seconds, run=harness.RUN):
    """That rank's wait for the other, that long in all, is `sync` and no other section."""
    spent = sections(rank, run)
    assert spent["sync"] > 0.7 * seconds, spent
    assert spent["forward"] + spent["backward"] < 0.3 * spent["sync"], spent
