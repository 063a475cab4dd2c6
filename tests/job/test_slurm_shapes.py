"""`describe` and the scheduler's answers, with a stand-in for the Slurm versions not at hand."""

import contextlib
import json
import os
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recorders import Job, RecordersError
from recorders.job.slurm import lookup
from recorders.job.slurm.commands import Address
from recorders.job.slurm.describe import describe, description
from recorders.job.slurm.parse import parse_jobs
from tests.support import cli, eventually

VERSIONS = ("22.05", "23.11", "24.11")


def wrapped(value, version):
    if version == "22.05":
        return value
    return {"set": value is not None, "infinite": False, "number": value or 0}


def queued(version="22.05", job_id=7, state="RUNNING", hosts=("n1", "n2"), **more):
    """One job as squeue lists it."""
    if version == "24.11":
        allocation = [
            {"name": host, "cpus": {"count": 4, "used": 0}, "memory": {"allocated": 2048}}
            for host in hosts
        ]
        resources = {"nodes": {"list": ",".join(hosts), "allocation": allocation}}
    else:
        nodes = [{"nodename": host, "cpus_used": 4, "memory_allocated": 2048} for host in hosts]
        resources = {"nodes": ",".join(hosts), "allocated_nodes": nodes}
    numbers = {"cpus": 4 * len(hosts), "array_job_id": 0, "array_task_id": None, "het_job_id": 0}
    numbers |= {"het_job_offset": None, "start_time": 1000, "end_time": 2000}
    job = {
        "job_id": job_id,
        "name": "train",
        "cluster": "hpc",
        "restart_cnt": 0,
        "job_state": state if version == "22.05" else [state],
        "job_resources": resources if hosts else None,
        "gres_detail": ["gpu:a100:2(IDX:0-1)"] * len(hosts),
        "command": "/w/train.sh --token=hunter2",
        "current_working_directory": "/w",
        **numbers,
        **more,
    }
    return {k: wrapped(v, version) if k in numbers else v for k, v in job.items()}


def tres(**counts):
    kinds = {"gpu": {"type": "gres", "name": "gpu"}}
    return {"allocated": [{"type": k, **kinds.get(k, {}), "count": n} for k, n in counts.items()]}


def accounted(version="24.11", state="TIMEOUT", start=1000, end=2000, **more):
    """One job as sacct lists it."""
    return {
        "job_id": 7,
        "name": "train",
        "cluster": "hpc",
        "nodes": "n[1-2]",
        "state": {"current": state if version == "22.05" else [state], "reason": "None"},
        "array": {"job_id": 0, "task_id": wrapped(None, version)},
        "time": {"start": start, "end": end},
        "tres": tres(cpu=8, mem=4096, gpu=4),
        "submit_line": "sbatch --export=TOKEN=hunter2 -J train train.sh hunter2",
        "working_directory": "/w",
        **more,
    }


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Installs commands that serve the given jobs, or run the given shell line."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(lookup, "_answers", {})
    monkeypatch.setattr(lookup, "_resting_until", {})

    def install(squeue=(), sacct="echo Slurm accounting storage is disabled >&2; exit 1"):
        for name, answer in (("squeue", squeue), ("sacct", sacct)):
            if not isinstance(answer, str):
                Path(f"{name}.json").write_text(json.dumps({"jobs": answer}))
                answer = f"cat {name}.json"
            Path(name).write_text(f"#!/bin/sh\necho {name} >> calls\n{answer}\n")
            Path(name).chmod(0o755)

    return install


def resources(found):
    return [
        (r.hostname, r.cpus, r.memory_mb, r.gpus) for role in found.roles for r in role.replicas
    ]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("source", ["squeue", "sacct"])
def test_every_shape_gives_the_same_description(slurm, version, source):
    if source == "squeue":
        slurm([queued(version, 70, hosts=["x"]), queued(version, state="TIMEOUT")])
    else:
        slurm("echo error: Invalid job id specified >&2; exit 1", [accounted(version)])
    found = describe("slurm://7")
    assert (found.job_id, found.state) == ("7", "TIMEOUT")
    assert resources(found) == [("n1", 4, 2048, 2), ("n2", 4, 2048, 2)]
    [role] = found.roles
    assert (role.name, Path(role.entrypoint).name, role.image) == ("train", "train.sh", "/w")
    assert "hunter2" not in repr(found)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_pending_job_has_a_reason_and_no_hosts(slurm, version):
    slurm([queued(version, state="PENDING", hosts=(), state_reason="Resources")])
    found = describe("slurm://7")
    assert (found.state, found.reason, resources(found)) == ("PENDING", "Resources", [])


def test_what_is_unset_or_new_is_not_guessed(slurm):
    job = queued("23.11", state="HIBERNATING", cpus=None, gres_detail=None)
    job["job_resources"]["allocated_nodes"] = [
        {"nodename": "n1", "cpus_used": 0, "memory_allocated": wrapped(None, "23.11")}
    ]
    slurm([job])
    found = describe("slurm://7")
    assert (found.state, resources(found)) == ("UNKNOWN", [("n1", None, None, None)])


def test_totals_are_not_spread_evenly_over_unequal_hosts(slurm):
    batch = {"step": {"name": "batch"}, "tres": tres(cpu=6, mem=1024)}
    slurm([], [accounted(nodes="n[1-3]", tres=tres(cpu=12, mem=3072), steps=[batch])])
    assert [node[1:] for node in resources(describe("slurm://7"))] == [
        *((6, 1024, None), (None, 1024, None), (None, 1024, None))
    ]


@pytest.mark.parametrize(
    ("detail", "gpus"),
    [("gpu:8(IDX:0-7)", 8), ("gpu:a:1(IDX:0),gpu:4090:2(IDX:1,2)", 3), ("gpu(CNT:2)", 2), ("", 0)],
)
def test_gpus(slurm, detail, gpus):
    slurm([queued(hosts=["n1"], gres_detail=[detail], container="/images/a")])
    [role] = describe("slurm://7").roles
    assert (role.replicas[0].gpus, role.image) == (gpus, "/images/a")


@pytest.mark.parametrize(
    "line", ["sbatch --wrap python a.py hunter2.py", "sbatch --comment hunter2 run", "srun hunter2"]
)
def test_a_submit_line_with_no_clear_script_gives_no_entrypoint(slurm, line):
    slurm([], [accounted(submit_line=line)])
    assert describe("slurm://7").roles[0].entrypoint is None


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_the_task_that_kept_the_arrays_id_is_not_the_whole_array(slurm, version):
    slurm(
        [
            queued(version, 1235, hosts=["n1"], array_job_id=1234, array_task_id=0),
            queued(version, 1234, hosts=["n2"], array_job_id=1234, array_task_id=1),
        ]
    )
    for address in ("slurm://1234", "slurm://1234_1"):
        found = describe(address)
        assert (found.job_id, [node[0] for node in resources(found)]) == ("1234_1", ["n2"])
    assert describe("slurm://1235").job_id == "1234_0"
    assert [role.job_id for role in describe("slurm://1234_*").roles] == ["1234_0", "1234_1"]
    assert "slurm://1234_*" in cli("describe", "slurm://1234").stdout


def test_a_task_that_has_not_started_is_found_in_its_arrays_record(slurm):
    slurm([queued(state="PENDING", hosts=(), array_job_id=7, array_task_string="1,4-10:2%1")])
    assert [describe(f"slurm://7_{task}").state for task in (1, 6)] == ["PENDING"] * 2
    with pytest.raises(RecordersError, match="squeue does not know it"):
        describe("slurm://7_5")


@pytest.mark.parametrize("job", ["7", " SLURM://7/ ", "slurm://torchx/7"])
def test_other_spellings_of_an_id(slurm, job):
    slurm([queued()])
    assert describe(job).job_id == "7"


@pytest.mark.parametrize(
    "job", ["", "slurm://", "slurm://abc", "slurm://7;ls", "slurm://--all", "k8s://7", "slurm://0"]
)
def test_a_malformed_id_never_reaches_slurm(slurm, job):
    slurm([queued()])
    with pytest.raises(RecordersError, match="Write slurm://1234"):
        describe(job)
    assert not Path("calls").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("squeue", "message"),
    [
        ([queued(job_id=8)], "squeue does not know it; sacct failed: Slurm accounting storage"),
        ("echo Unable to contact slurm controller >&2; exit 1", "Unable to contact"),
        ("echo JOBID hunter2", "not Slurm's JSON"),
    ],
)
def test_a_failure_is_one_clear_line(slurm, squeue, message):
    slurm(squeue)
    result = cli("describe", "slurm://7")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert "hunter2" not in result.stderr


def test_a_missing_slurm_says_where_to_run(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(RecordersError, match=r"squeue is not on PATH.*login node"):
        describe("slurm://7")


@pytest.mark.slow
def test_a_hanging_slurm_is_given_up_and_ended(slurm):
    slurm("sleep 600 & echo $! > pid; wait")
    with pytest.raises(RecordersError, match="squeue did not answer within 2 s"):
        describe("slurm://7", timeout_seconds=2)
    command_line = Path(f"/proc/{Path('pid').read_text().strip()}/cmdline")

    def ended():
        with contextlib.suppress(OSError):
            return not command_line.read_bytes()
        return True

    eventually(ended)


@pytest.mark.slow
def test_the_command_prints_names_as_text(slurm):
    slurm([queued(name="[red]a\x1b[2J")])
    text = cli("describe", "slurm://7").stdout
    assert "[red]a\\x1b[2J" in text
    assert "\x1b" not in text
    assert ["1", "n2", "RUNNING", "4", "2,048", "2"] in [line.split() for line in text.splitlines()]
    assert json.loads(cli("describe", "slurm://7", "--json").stdout) == describe("7").to_dict()


def rank(restarts=0, cluster="hpc", world_size=4, host="n1", **variables):
    variables |= {"SLURM_CLUSTER_NAME": cluster, "SLURM_RESTART_COUNT": str(restarts)}
    return Job("run", world_size=world_size, host=host, job_id="slurm://7", variables=variables)


def test_each_attempt_of_a_requeued_job_has_its_own_end_and_hosts(slurm):
    history = [
        accounted(state="PREEMPTED", start=1000, end=2000),
        accounted(state="NODE_FAIL", start=2010, end=3300, nodes="n[1,3]"),
        accounted(state="OUT_OF_MEMORY", start=4000, end=5000),
        accounted(state="TIMEOUT", start=6000, end=7000),
        accounted(state="CANCELLED", start=7010, end=7020),
    ]
    slurm([queued(state="CANCELLED", restart_cnt=4, start_time=7010, end_time=7020)], history)
    attempts = [(1005, 2020), (2012, 3000), (4005, 4999), (6005, 7000), (7011, 7019)]
    assert [lookup.end_reason(rank(n), *times) for n, times in enumerate(attempts)] == [
        *("preempted", "node failure", "out of memory", "timed out", None)
    ]
    assert lookup.expected_hosts(rank(1)) == ("n1", "n3")
    assert Path("calls").read_text().split() == ["sacct", "squeue"]


def test_requeues_seconds_apart_are_not_confused(slurm):
    first = accounted(state="PREEMPTED", start=1000, end=1001)
    slurm([], [first, accounted(state="NODE_FAIL", start=1003, end=1010)])
    assert lookup.end_reason(rank(), 1000.5, 1003.2, 1003.9) == "preempted"
    assert lookup.end_reason(rank(1), 1003.9, 1010) == "node failure"
    assert lookup.end_reason(rank(1), 1002.5, 1009) == "node failure"  # A clock that is behind.


def test_within_one_second_the_host_tells_requeues_apart(slurm):
    second = accounted(state="RUNNING", start=1001, nodes="n3")
    slurm([], [accounted(state="NODE_FAIL", start=1000, end=1001), second])
    assert lookup.end_reason(rank(), 1001.1, 1001.3) == "node failure"
    assert lookup.end_reason(rank(1, host="n3"), 1001.9, 1005) is None


@pytest.mark.parametrize("third_host", ["n1", "n3"])
@pytest.mark.parametrize("third_start", [None, 1000, 1001])
def test_an_attempt_never_gets_the_node_failure_of_the_one_before(slurm, third_host, third_start):
    records = [
        accounted(state="PREEMPTED", start=990, end=995),
        accounted(state="NODE_FAIL", start=1000, end=1001),
    ]
    if third_start:  # Otherwise accounting has not caught up.
        records.append(accounted(state="CANCELLED", start=third_start, end=1004, nodes=third_host))
    slurm([], records)
    assert lookup.end_reason(rank(1), 1000.5, 1001.1, 1001.8) == "node failure"
    assert lookup.end_reason(rank(2, host=third_host), 1001.8, 1003) is None


def test_an_allocation_on_other_nodes_is_not_the_attempts(slurm):
    slurm([], [accounted(state="NODE_FAIL", start=1000, end=1010)])
    assert lookup.end_reason(rank(host="alias", SLURMD_NODENAME="n1"), 1001, 1009) == "node failure"
    assert lookup.end_reason(rank(host="n9", SLURMD_NODENAME="n9"), 1001, 1009) is None


@pytest.mark.parametrize("state", ["REQUEUED", ["PENDING", "REQUEUED"]])
def test_a_requeued_allocation_keeps_its_times_hosts_and_reason(slurm, state):
    step = {"state": ["OUT_OF_MEMORY"], "time": {"end": 1500}}
    slurm([], [{**accounted(steps=[step]), "state": {"current": state}}])
    assert lookup.end_reason(rank(), 1005, 1499) == "out of memory"
    assert lookup.expected_hosts(rank()) == ("n1", "n2")


def test_the_queue_period_is_that_of_the_attempts_own_allocation(slurm):
    first = accounted(state="PREEMPTED", time={"eligible": 900, "start": 1000, "end": 1100})
    second = accounted(time={"eligible": 1220, "start": 1500, "end": 2000})
    unknown_start = accounted(time={"eligible": 2100, "start": None, "end": 3000})
    slurm([], [first, second, unknown_start])
    attempts = [(1001, 1099), (1501, 1999), (2500, 2999)]
    periods = [lookup.queue_period(rank(n), *times) for n, times in enumerate(attempts)]
    assert periods == [(900, 1000), (1220, 1500), None]


def test_an_allocation_whose_start_accounting_missed_still_has_its_end(slurm):
    slurm([], [accounted(state="PREEMPTED", time={"start": None, "eligible": 990, "end": 1002})])
    assert lookup.end_reason(rank(), 1001, 1002) == "preempted"


def test_an_allocations_end_is_not_the_end_of_other_attempts(slurm):
    slurm([], [accounted()])
    assert lookup.end_reason(rank(), 1005, 1999) == "timed out"
    assert lookup.end_reason(rank(), 1005, 1500) is None
    assert lookup.end_reason(rank(), 1005, 1950, next_start=1960) is None
    assert lookup.end_reason(rank(cluster="other"), 1005, 1999) is None
    assert lookup.end_reason(rank(), 100, 200) is None  # The id was used again later.
    assert lookup.end_reason(rank(), 9000, 9100) is None


def test_a_step_that_ran_out_of_memory_ends_its_attempt(slurm):
    step = {"state": ["OUT_OF_MEMORY"], "time": {"end": 1500}}
    slurm([], [accounted(state="COMPLETED", steps=[step])])
    assert lookup.end_reason(rank(), 1005, 1499, 1510) == "out of memory"
    assert lookup.end_reason(rank(), 1510, 1520) is None


def test_without_accounting_only_the_latest_attempt_is_known(slurm):
    slurm([queued(state="TIMEOUT", restart_cnt=1)])
    assert [lookup.end_reason(rank(n), 1005, 1999) for n in (0, 1)] == [None, "timed out"]
    assert [lookup.expected_hosts(rank(n)) for n in (0, 1)] == [(), ("n1", "n2")]


def test_hosts_that_were_never_to_report_are_not_expected(slurm):
    slurm([queued(hosts=("n1", "n2", "n3"))])
    assert lookup.expected_hosts(rank(SLURM_STEP_NODELIST="n[1-2]")) == ("n1", "n2")
    step_for_each_node = rank(SLURM_STEP_NODELIST="n1", GROUP_WORLD_SIZE="3")
    assert lookup.expected_hosts(step_for_each_node) == ("n1", "n2", "n3")
    assert lookup.expected_hosts(rank(world_size=1)) == ()
    assert lookup.expected_hosts(rank(host="another-jobs")) == ()


@pytest.mark.slow
def test_a_report_on_many_runs_waits_for_a_hanging_slurm_once(slurm, monkeypatch):
    monkeypatch.setattr(lookup, "_TIMEOUT_SECONDS", 1)
    slurm("sleep 600", "sleep 600")
    assert lookup.end_reason(Job("run", job_id="torchrun://7"), 0, 1) is None
    assert not Path("calls").exists()
    for job_id in range(1, 20):
        job = Job("run", job_id=f"slurm://{job_id}")
        assert (lookup.end_reason(job, 0, time.time()), lookup.expected_hosts(job)) == (
            None,
            (),
        )
    assert len(Path("calls").read_text().split()) <= 2


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from([7, "RUNNING", "n[1-3]", "0xF", "1-9:0", "cpu=1,mem=9P", "gpu:1", "batch"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@st.composite
def _damaged_jobs(draw):
    def damage(value):
        if not value or not isinstance(value, dict | list) or draw(st.integers(0, 4)) == 0:
            return draw(_JSON)
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = damage(value[key])
        return value

    version = draw(st.sampled_from(VERSIONS))
    step = {"step": {"name": "batch"}, "state": "OUT_OF_MEMORY", "tres": tres(cpu=3)}
    jobs = [
        queued(version, array_job_id=7, array_task_string="1-3", tres_alloc_str="cpu=8"),
        queued(version, het_job_id=7),
        accounted(version, steps=[step]),
    ]
    for _ in range(draw(st.integers(1, 8))):
        index = draw(st.integers(0, 2))
        jobs[index] = damage(jobs[index])
    return json.dumps({"jobs": jobs}).encode()


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(_damaged_jobs() | st.binary() | st.just(b'{"jobs":' + b"[" * 100_000))
def test_any_output_is_read_or_refused(data):
    try:
        records = parse_jobs(data)
    except RecordersError as error:
        assert "Slurm's JSON" in str(error)
        return
    for address in map(Address.parse, ("7", "7_2", "7_*", "7+0")):
        if selected := address.select(records):
            found = description(address, selected)
            json.dumps(found.to_dict(), allow_nan=False)
            assert all(value is None or value >= 0 for r in resources(found) for value in r[1:])


def test_replicas_have_different_ids_when_numbered_components_have_several_hosts(slurm):
    slurm(
        [
            queued(job_id=7 + n, name=f"trainer-{n}", hosts=hosts, het_job_id=7, het_job_offset=n)
            for n, hosts in enumerate([("n1", "n2"), ("n3", "n4")])
        ]
    )
    (role,) = describe("slurm://7").roles
    assert [(r.id, r.hostname) for r in role.replicas] == list(enumerate(["n1", "n2", "n3", "n4"]))


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("Unable to contact slurm controller", "squeue failed: Unable to contact slurm controller"),
        ("Invalid job id specified", "squeue does not know it"),
    ],
)
def test_an_error_inside_the_json_is_not_taken_for_an_unknown_job(slurm, error, said):
    answer = json.dumps({"jobs": [], "errors": [{"error": error, "description": "load jobs"}]})
    slurm(f"echo '{answer}'")
    with pytest.raises(RecordersError, match=said):
        describe("slurm://7")
