"""Which hosts `recorders fleet` holds a failure against, and what it charges for it."""

import json

import pytest

from tests.support.jsonl_runs import T0, imported, invoke, line, sectioned, steps, summary

DAY = 86400
SEGFAULT = {"event": "EXIT", "details": {"signal": "SIGSEGV"}}
STOPPED = {"event": "EXIT", "details": {"signal": "SIGTERM"}}
SILENT = {"event": "HEARTBEAT"}
TIMED_OUT = {
    "event": "FAILURE",
    "details": {"type": "DistBackendError", "message": "NCCL error: remote process exited"},
}


def add_failed_runs(*ranks):
    """Two runs on different days. Each rank is its host, when it ended, and how."""
    for day in (0, 2):
        start = day * DAY
        lines = []
        for rank, (host, ended, how) in enumerate(ranks):
            lines += [
                line(start, "START_JOB", rank=rank, host=host),
                *steps(start, 1, 20, rank=rank),
            ]
            lines += [line(start + 20, "START_STEP", 21, rank=rank)]
            lines += [line(start + ended, rank=rank, **how)]
        imported(lines, f"runs/failed-{day}")
    healthy = [line(0, "START_JOB", host="other"), *steps(0, 1, 60), line(60, "END_JOB")]
    imported(healthy, "runs/healthy")


def fleet(*args):
    return json.loads(invoke("fleet", "runs", "--json", *args).stdout)


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([("n0", 20.5, SILENT)], id="only the leader records"),
        pytest.param([("n0", 20.5, TIMED_OUT)], id="the leader lost a peer"),
        pytest.param([("n0", 20.5, SILENT)] * 2, id="all ranks of one host are killed"),
    ],
)
def test_a_failure_that_singles_out_no_host_counts_against_none(ranks):
    add_failed_runs(*ranks)
    found = fleet()
    assert sum(found["failures"].values()) == 2
    assert [(host["failures"], host["suspect"]) for host in found["hosts"]] == [(0, False)] * 2


def test_an_unexplained_crash_counts_against_the_host_where_it_began():
    add_failed_runs(("n0", 23, STOPPED), ("n1", 20.5, SEGFAULT))
    assert invoke("fleet", "runs", "--suspects").stdout == "n1\n"


def raised(kind, message):
    return {"event": "FAILURE", "details": {"type": kind, "message": message}}


@pytest.mark.parametrize(
    "how",
    [
        pytest.param(raised("RuntimeError", "my check did not pass"), id="an unknown exception"),
        pytest.param({"event": "EXIT", "details": {"code": 1}}, id="an exit code"),
        pytest.param({"event": "EXIT", "details": {"signal": "SIGINT"}}, id="an interrupt"),
        pytest.param(raised("ConnectionError", "Max retries exceeded"), id="a failed download"),
    ],
)
def test_a_program_that_ends_itself_on_one_host_is_no_fault_of_that_host(how):
    add_failed_runs(("n0", 23, STOPPED), ("n1", 20.5, how))
    found = fleet()
    assert (found["failures"]["hardware"], sum(found["failures"].values())) == (0, 2)
    assert not any(host["failures"] or host["suspect"] for host in found["hosts"])


def test_an_exception_from_the_interconnect_is_a_hardware_failure():
    how = raised("RuntimeError", "NET/IB: Got completion with error 12, IBV_WC_RETRY_EXC_ERR")
    add_failed_runs(("n0", 23, STOPPED), ("n1", 20.5, how))
    assert fleet()["failures"]["hardware"] == 2


@pytest.mark.parametrize(("slow_rank", "counted"), [(0, {}), (2, {"n1": 1})])
def test_a_slow_rank_counts_against_its_host_unless_it_is_the_leader(slow_rank, counted):
    lines = []
    for rank in range(4):
        work = 0.8 if rank == slow_rank else 0.5
        own = [line(0, "START_JOB", host=f"n{rank // 2}")]
        own += [*sectioned(100, forward=work, sync=0.9 - work), line(100, "END_JOB")]
        lines += [{**item, "rank": rank} for item in own]
    imported(lines)
    found = fleet()
    assert [cause["slow_findings"] for cause in found["causes"]] == [1]
    assert {h["host"]: h["slow_findings"] for h in found["hosts"] if h["slow_findings"]} == counted


def test_a_hosts_hours_leave_out_excluded_intervals():
    imported([line(0, "START_JOB", host="n0"), *steps(0, 1, 60), line(60, "END_JOB")])
    (host,) = fleet("--exclude", T0 + 10, T0 + 30, "--exclude", T0 + 50, T0 + 90)["hosts"]
    assert host["hours"] * 3600 == pytest.approx(30)


def test_the_losses_of_an_elastic_run_are_what_it_used_less_what_was_productive():
    def capacity(seconds, count):
        return line(seconds, "CAPACITY", details={"accelerators": 3600 * count})

    lines = [line(0, "START_JOB"), capacity(0, 1), *steps(0, 1, 20), capacity(20, 8)]
    lines += [*steps(20, 21, 40), line(40, "FAILURE", details={"type": "KeyError"})]
    lines += [line(70, "START_JOB"), capacity(70, 2), *steps(70, 31, 60), line(100, "END_JOB")]
    imported(lines)
    found = fleet()
    lost = found["accelerator_hours"] * (1 - found["goodput"])
    assert lost == pytest.approx(10 * 8 + 30 * 2)
    assert sum(cause["accelerator_hours"] for cause in found["causes"]) == pytest.approx(lost)


def test_steps_redone_after_an_elastic_wait_cost_the_accelerators_that_ran_them():
    def slices(seconds, count):
        return line(seconds, "CAPACITY", details={"slices": count})

    def phase(name, start, end):
        edges = ((start, "START"), (end, "END"))
        return [line(at, f"{edge}_CUSTOM_BADPUT_EVENT", name=name) for at, edge in edges]

    lines = [line(0, "START_JOB"), slices(0, 2), *steps(0, 1, 20), slices(20, 0)]
    lines += [*phase("elastic_wait", 20, 30), slices(30, 1), *phase("elastic_reinit", 30, 34)]
    imported([*lines, *steps(34, 16, 30), line(49, "END_JOB")])
    rate = ("--accelerators-per-rank", 7200)
    assert fleet(*rate)["causes"][0]["accelerator_hours"] == pytest.approx(5 * 2 + 4 * 1)
    (incident,) = summary("runs/job", *rate, "--price-per-accelerator-hour", 3)["incidents"]
    assert incident["cost"] == pytest.approx(3 * 14)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ((), [400]),
        (("--since", T0 + 800), [200]),
        (("--until", T0 + 600), [100]),
        (("--exclude", T0 + 600, T0 + 1000), [200]),
        (("--exclude", T0 + 300, T0 + 1300), []),
    ],
)
def test_a_slowdown_costs_only_its_part_within_the_period(options, lost):
    """Steps 400 to 799 take two seconds, and the others one."""
    starts = [line(step + min(max(0, step - 400), 400), "START_STEP", step) for step in range(1200)]
    imported([line(0, "START_JOB"), *starts, line(1600, "END_JOB")])
    causes = fleet("--accelerators-per-rank", 3600, *options)["causes"]
    assert [cause["accelerator_hours"] for cause in causes] == pytest.approx(lost, rel=0.01)
