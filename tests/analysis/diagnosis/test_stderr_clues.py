"""Root causes from what `recorders run` saved of a failed command."""

import pytest

from recorders import Event
from tests.support.rank_histories import Rank, job, only, summary

ECC = "  what():  CUDA error: uncorrectable ECC error encountered\n"
IMPORT = """Traceback (most recent call last):
  File "/code/train.py", line 3, in <module>
    import model
  File "/code/model.py", line 1, in <module>
    import flash
ModuleNotFoundError: No module named 'flash'
"""
SUMMARY = """Traceback (most recent call last):
  File "/env/bin/torchrun", line 8, in <module>
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
SHM = (
    "n0:1:1 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9 bytes\n"
)
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n0 CANCELLED AT 2026-01-01T00:00:00 {}***\n"
LOST_PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer\n"


def ended(stderr, status=1, steps=0, **details):
    (rank,) = job(1, steps=steps)
    how = {"code": status} if status > 0 else {"signal": {-6: "SIGABRT", -9: "SIGKILL"}[status]}
    return only([rank.add(Event.EXIT, command_status=status, stderr=stderr, **how, **details)])


@pytest.mark.parametrize(
    ("stderr", "status", "expected"),
    [
        (IMPORT + SUMMARY, 1, "environment"),
        ("[rank1]: KeyError: 'label'\n" + LOST_PEER + SUMMARY, 1, "user_code"),
        (LOST_PEER + SUMMARY, 1, "peer_lost"),
        (IMPORT + "\nDuring handling of the above exception\n\nException: no\n", 1, "environment"),
        (SHM + "RuntimeError: NCCL error: unhandled system error\n", 1, "host_out_of_memory"),
        (SHM + "KeyError: 'label'\n", 1, "user_code"),
        (CANCELLED.format("DUE TO TIME LIMIT "), -9, "preempted"),
        (CANCELLED.format(""), -9, "unknown"),
        (IMPORT, -9, "unknown"),
        (IMPORT + "E0101 00:00:00 api.py:9] failed (exitcode: -11)\n" + SUMMARY, 1, "unknown"),
        (IMPORT + "RuntimeError: something new\n", 1, "unknown"),
        ("UserWarning: No module named 'apex'\nthe loss is nan, skipping\n", 1, "unknown"),
        ("n0:1:1 [0] NCCL WARN NET/Plugin: cannot open shared object file\n", -6, "unknown"),
    ],
)
def test_only_the_error_that_ended_the_command_gives_the_cause(stderr, status, expected):
    assert ended(stderr, status).root_cause == expected


def test_an_import_error_is_quoted_with_the_users_line():
    finding = ended(IMPORT + SUMMARY)
    assert finding.action == "stop"
    assert finding.evidence[1:] == (
        "The command printed \"ModuleNotFoundError: No module named 'flash'\".",
        "The innermost line of your own code was /code/model.py:1 in <module>.",
    )


def test_an_import_error_that_the_program_printed_and_got_over_stops_nothing():
    assert ended(IMPORT + "\nGoing on without it.\nThe lock is taken.\n").action == "restart"


def test_lines_from_before_the_last_steps_do_not_count():
    assert ended(ECC + "other words\n", -6, 10, stderr_old_lines=1).root_cause == "unknown"


@pytest.mark.parametrize(("is_local", "action"), [(True, "exclude_host"), (False, "restart")])
def test_a_host_is_excluded_only_if_the_line_is_its_own(is_local, action):
    finding = ended(ECC, -6, 10, is_local=is_local)
    assert (finding.root_cause, finding.action) == ("gpu_hardware", action)


def test_a_recorded_exception_with_a_cause_goes_before_stderr():
    (rank,) = job(1)
    rank.raises("'label'", "forward", "KeyError")
    finding = only([rank.add(Event.EXIT, command_status=1, stderr=ECC, is_local=True)])
    assert (finding.root_cause, finding.action) == ("user_code", "restart")


@pytest.mark.parametrize(("kills", "expected"), [(1, "host_out_of_memory"), (0, "unknown")])
def test_a_kill_is_for_memory_if_the_kernel_counted_one(kills, expected):
    assert ended("", -9, 10, oom_kills=kills).root_cause == expected


def test_details_of_the_wrong_type_are_ignored():
    assert ended(7, oom_kills="x", stderr_old_lines=[]).root_cause == "unknown"


@pytest.mark.parametrize(("seconds", "loops"), [(5, 1), (3600, 0)])
def test_a_command_that_records_nothing_loops_only_if_it_fails_soon(seconds, loops):
    details = {"code": 1, "command_status": 1, "recorded_nothing": True}
    ranks = [Rank(0, 1, start=5000 * n).wait(seconds).add(Event.EXIT, **details) for n in range(3)]
    assert [finding.kind for finding in summary(ranks).findings].count("crash_loop") == loops
