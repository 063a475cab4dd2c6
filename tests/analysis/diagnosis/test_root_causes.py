"""Root causes, actions, crash loops and the advice that follows from them."""

import dataclasses

import pytest

from recorders import Event
from recorders.analysis.diagnosis.exit_cause import ErrorText
from recorders.analysis.diagnosis.root_causes.classify import classify
from recorders.job.slurm import lookup
from tests.support.rank_histories import LOST, Rank, but, job, only, summary

ECC = "CUDA error: uncorrectable ECC error encountered"
CUDA_HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


def crash(culprit, message, kind="RuntimeError", **details):
    ranks = job()
    ranks[culprit].into(10, "forward").raises(message, "forward", kind, **details)
    for rank in but(ranks, culprit):
        rank.into(10, "sync").raises(LOST, "sync")
    return ranks


@pytest.mark.parametrize(
    ("kind", "message", "expected"),
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB", "gpu_out_of_memory"),
        ("OutOfMemoryError", "killed due to the node running low on memory", "host_out_of_memory"),
        ("DistBackendError", "/dev/shm/nccl-a: No space left on device", "host_out_of_memory"),
        ("OSError", "[Errno 28] No space left on device", "storage"),
        ("RuntimeError", ECC + CUDA_HINT, "gpu_hardware"),
        ("RuntimeError", "CUDA error: unknown error" + CUDA_HINT, "unknown"),
        ("RuntimeError", "CUBLAS_STATUS_ALLOC_FAILED", "unknown"),
        ("DistNetworkError", "failed to listen: address already in use", "environment"),
        ("DistBackendError", "ncclRemoteError NET/IB: Got completion from peer", "network"),
        ("", "heartbeat timeout: the task got preempted", "peer_lost"),
        ("ValueError", "the loss is NaN", "numerical"),
        ("ValueError", "no loss info for the tenant", "user_code"),
        ("OSError", "image file is truncated (3 bytes not processed)", "data"),
        ("RuntimeError", "something new", "unknown"),
        ("", "[rank3]: json.decoder.JSONDecodeError: Expecting value", "data"),
        ("ray.exceptions.OutOfMemoryError", "a task was killed", "host_out_of_memory"),
        ("WorkerCrashedError", "Some common causes include: (1) the OOM killer", "unknown"),
        ("", "its node has died. the actor's node was preempted", "preempted"),
        ("", "Call to ibv_reg_mr failed with error Cannot allocate memory", "environment"),
        ("", "NET/IB : mlx5_0:1 async fatal event: local catastrophic error", "network"),
        ("", "srun: error: n1: task 0: Out Of Memory", "host_out_of_memory"),
        ("ValueError", "Using fp8 requires `torchao` to be installed.", "environment"),
        ("RuntimeError", "CUDA error: unspecified launch failure", "unknown"),
        ("RuntimeError", "CUDA error: an illegal memory access was encountered", "user_code"),
        ("RuntimeError", "batch2 must be a 3D tensor", "user_code"),
        ("RuntimeError", "running_var should contain 8 elements not 4", "user_code"),
        ("RuntimeError", "INTERNAL ASSERT FAILED: expected a tensor", "unknown"),
        ("RuntimeError", "unexpected EOF, expected 64 more bytes.", "storage"),
        ("ValueError", "The parameter scale has invalid values", "numerical"),
        ("", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "unknown"),
        ("", "its node has died. This can happen if the node was preempted.", "host_lost"),
        ("ImportError", "libtorch.so: cannot read file data: Input/output error", "storage"),
        ("KeyError", "'preempted'", "user_code"),
        ("AttributeError", "'Env' object has no attribute 'gpu_is_lost'", "user_code"),
        ("KeyError", 'Caught it.\n  File "c10d.py", line 3, in f\n    g(timeout)', "user_code"),
    ],
)
def test_an_errors_words_give_its_root_cause(kind, message, expected):
    clue = classify([ErrorText(kind, message)])
    assert (clue.root_cause if clue else "unknown") == expected


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.parametrize(
    ("kind", "message", "root_cause", "action"),
    [
        ("RuntimeError", ECC, "gpu_hardware", "exclude_host"),
        ("RuntimeError", "Invalid access of peer GPU memory", "gpu_hardware", "restart"),
        ("RuntimeError", "uncorrectable NVLink error detected", "gpu_hardware", "restart"),
        ("KeyError", "'label'", "user_code", "restart"),
        (
            "TypeError",
            "f() got an unexpected keyword argument 'nccl_timeout'",
            "user_code",
            "restart",
        ),
        ("RayTaskError(RuntimeError)", f"ray::Worker.step()\n{ECC}", "gpu_hardware", "restart"),
        ("CheckpointException", f"ranks:dict_keys([7])\n{ECC}", "gpu_hardware", "restart"),
    ],
)
def test_cause_and_action_do_not_depend_on_the_rank(culprit, kind, message, root_cause, action):
    found = summary(crash(culprit, message, kind))
    (finding,) = found.findings
    (incident,) = found.incidents
    assert (finding.root_cause, finding.action) == (root_cause, action)
    assert (incident.root_cause, incident.host) == (root_cause, f"n{culprit // 2}")


def test_the_chain_and_the_users_line_are_evidence():
    chain = [{"type": "OSError", "message": "Disk quota exceeded"}, "junk"]
    finding = only(crash(1, "cannot save", "ValueError", chain=chain, user_line="a.py:7 in f"))
    assert finding.root_cause == "storage"
    assert "Behind that was OSError: Disk quota exceeded." in finding.evidence
    assert "The innermost line of your own code was a.py:7 in f." in finding.evidence


def test_a_caught_key_error_does_not_hide_the_error_raised_in_its_handler():
    chain = [{"type": "KeyError", "message": "'shard-3'"}]
    finding = only(crash(1, "Max retries exceeded", "ConnectionError", chain=chain))
    assert finding.root_cause == "network"


def test_a_configured_phrase_goes_before_the_table():
    ranks = crash(1, "The Blob Gateway (v2) refused", "ValueError")
    rules = {"blob gateway (v2)": "storage", "refused": "no such cause"}
    ranks[1].header = dataclasses.replace(ranks[1].header, root_cause_rules=rules)
    assert only(ranks).root_cause == "storage"


@pytest.mark.parametrize(("steps", "action"), [(0, "stop"), (10, "restart")])
def test_a_missing_module_stops_only_a_job_that_never_trained(steps, action):
    (rank,) = job(1, steps=steps)
    finding = only([rank.raises("No module named 'x'", "other", "ModuleNotFoundError")])
    assert (finding.root_cause, finding.action) == ("environment", action)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [(None, "unknown"), ("preempted", "preempted"), ("node failure", "host_lost")],
)
def test_a_kill_has_a_cause_only_on_the_schedulers_word(monkeypatch, reason, expected):
    monkeypatch.setattr(lookup, "end_reason", lambda *_: reason)
    monkeypatch.setattr(lookup, "expected_hosts", lambda _: ())
    finding = only(job(job_id="slurm://7"))
    assert (finding.root_cause, finding.action) == (expected, "restart")


def attempts(*plans):
    """Each plan is the first step, the step that fails, and the exception's type if any."""
    ranks = []
    for number, (first, last, kind) in enumerate(plans):
        rank = Rank(0, 1, start=100 * number).steps(first, last).into(last, "forward")
        ranks.append(rank.raises("bad", "forward", kind) if kind else rank.add(Event.HEARTBEAT))
    return summary(ranks)


def loop_actions(found):
    return [finding.action for finding in found.findings if finding.kind == "crash_loop"]


@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([(0, 30, "KeyError"), (20, 30, "KeyError"), (20, 30, "KeyError")], ["stop"]),
        ([(20, 30, "MemoryError"), (20, 31, "MemoryError"), (20, 32, "MemoryError")], ["stop"]),
        ([(20, 30, None)] * 3, ["stop"]),
        ([(20, 30, "KeyError")] * 3 + [(20, 50, None)], ["none"]),
        ([(20, 30, "KeyError")] * 2, []),
        ([(0, 10, "KeyError"), (10, 20, "KeyError"), (20, 30, "KeyError")], []),
        ([(20, 30, "KeyError"), (20, 30, "MemoryError"), (20, 30, "KeyError")], []),
        ([(20, 30, None), (20, 25, None), (20, 28, None)], []),
    ],
)
def test_a_crash_loop_is_one_cause_three_times_with_no_progress(plans, expected):
    assert loop_actions(attempts(*plans)) == expected


def failing_at(steps, end, apart_seconds=100):
    """Attempts that start from step 0, and that `end` ends at each of those steps."""
    return summary(
        end(Rank(0, 1, start=apart_seconds * number).steps(step).into(step, "forward"))
        for number, step in enumerate(steps)
    )


@pytest.mark.parametrize("steps", [(9, 5, 7), (9, 9, 9)])
@pytest.mark.parametrize(
    "end",
    [
        lambda rank: rank.add(Event.EXIT, signal="SIGTERM"),
        lambda rank: rank.add(Event.EXIT, code=143),
        lambda rank: rank.raises("Process 7 got signal: 15", "forward", "SignalException"),
    ],
)
def test_a_job_that_is_told_to_stop_before_each_first_checkpoint_is_in_no_loop(steps, end):
    assert loop_actions(failing_at(steps, end)) == []


@pytest.mark.parametrize(("steps", "expected"), [((9, 5, 7), []), ((9, 9, 9), ["stop"])])
def test_a_bare_exit_code_makes_a_loop_only_at_one_step(steps, expected):
    assert loop_actions(failing_at(steps, lambda rank: rank.add(Event.EXIT, code=1))) == expected


@pytest.mark.parametrize(
    ("steps", "apart_seconds", "expected"),
    [
        ((5, 20, 40), 400, []),
        ((0, 0, 0), 100, []),
        ((0, 0, 0), 400, ["stop"]),
        ((9, 9, 9), 100, ["stop"]),
    ],
)
def test_a_storage_error_makes_a_loop_only_if_it_picks_a_step_or_lasts(
    steps, apart_seconds, expected
):
    def end(rank):
        return rank.raises("[Errno 5] Input/output error", "forward", "OSError")

    assert loop_actions(failing_at(steps, end, apart_seconds)) == expected


def test_advice_in_a_crash_loop_is_to_fix_its_cause():
    advice = " ".join(item.message for item in attempts(*[(20, 30, "KeyError")] * 4).advice)
    assert "Fix the cause of the crash loop" in advice
    assert "Restart automatically" not in advice and "more often" not in advice


def test_a_job_that_restarts_promptly_is_not_told_to_restart_automatically():
    found = attempts((0, 10, "MemoryError"), (10, 20, "MemoryError"))
    assert "already restarts promptly. Look for a leak" in found.advice[0].message


def test_a_job_that_was_aborted_is_not_told_to_set_the_abort():
    (rank,) = job(1)
    rank.into(10, "forward").wait(300).add(Event.EXIT, code=124, kind="abort")
    assert "abort_after_seconds ended the hang" in summary([rank]).advice[0].message
