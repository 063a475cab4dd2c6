"""The verdict on a run, and how it reaches a scheduler."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from recorders import Event, Finding
from recorders.capture.torchrun_error_file import write_error_file
from recorders.cli import main
from recorders.runs import failure_report
from recorders.runs.verdict import EXIT_STATUSES, verdict
from tests.support import ROOT, cli
from tests.support.rank_histories import LOST, Rank, but, job, write

ECC = "CUDA error: uncorrectable ECC error encountered"


def crash(message, kind="RuntimeError", **options):
    ranks = job(**options)
    last = options.get("first", 0) + 10
    ranks[3].into(last, "forward").raises(message, "forward", kind)
    for rank in but(ranks, 3):
        rank.into(last, "sync").raises(LOST, "sync")
    return ranks


def loop():
    return [rank for number in range(3) for rank in crash("'a'", "KeyError", start=100 * number)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "status", "action", "root_cause", "hosts"),
    [
        (lambda: [rank.end() for rank in job()], 0, "none", "unknown", []),
        (job, 0, "restart", "unknown", []),
        (lambda: crash("'a'", "KeyError"), 0, "restart", "user_code", []),
        (lambda: crash(ECC), 4, "exclude_host", "gpu_hardware", ["n1"]),
        (loop, 3, "stop", "user_code", []),
        (lambda: loop() + crash("x", "MemoryError", start=300), 0, "restart", None, []),
        (lambda: crash(ECC) + crash("'a'", "KeyError", start=100), 0, "restart", "user_code", []),
        (lambda: crash(ECC) + [rank.end() for rank in job(start=100)], 0, "none", "unknown", []),
    ],
)
def test_the_latest_attempt_decides(ranks, status, action, root_cause, hosts):
    write(ranks(), "r")
    result = CliRunner().invoke(main, ["verdict", "r", "--json"])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["action"], found["exclude_hosts"]) == (status, action, hosts)
    assert found["root_cause"] == (root_cause or "host_out_of_memory")
    assert found == verdict("r").to_dict() and found["message"]
    assert CliRunner().invoke(main, ["verdict", "r", "--hosts"]).stdout == ",".join(hosts) + "\n"


def test_a_fault_counts_though_the_leader_had_not_begun():
    culprit = Rank(3, 4).raises(ECC, "other")
    write([culprit, Rank(0, 4, start=3).wait(1).add(Event.EXIT, signal="SIGTERM")], "r")
    assert verdict("r").exclude_hosts == ("n1",)


def test_a_directory_without_a_run_cannot_be_used():
    result = CliRunner().invoke(main, ["verdict", "."])
    assert result.exit_code == 2 and "no journal" in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("exit(9)", 9), ("exit(3)", 1), (f"raise OSError({ECC!r})", 4), ("import no_x", 3)],
)
def test_the_wrapper_can_exit_with_the_verdict(ending, status):
    source = f"from recorders import measurement\nmeasurement.initialize().__enter__()\n{ending}"
    flags = ("--exit-verdict", "--termination-log=log")
    assert cli("run", *flags, sys.executable, "-c", source).returncode == status
    assert Path("log").exists() == bool(status)


@pytest.mark.slow
def test_a_pod_of_a_large_job_reports_on_its_own_ranks():
    source = "from recorders import measurement\nwith measurement.initialize(): {}['a']"
    env = {"RECORDERS_RANK": "70", "RECORDERS_WORLD_SIZE": "100"}
    cli("run", "--termination-log=log", sys.executable, "-c", source, env=env)
    text = Path("log").read_text()
    assert text.startswith("Rank 70 on ") and "(user_code)" in text and "Never" not in text


@pytest.mark.slow
def test_a_wrapped_worker_that_cannot_write_its_error_file_gets_one():
    env = {"TORCHELASTIC_ERROR_FILE": "error.json"}
    cli("run", "--run=r", sys.executable, "-c", "import no_x", env=env)
    written = json.loads(Path("error.json").read_text())["message"]["extraInfo"]["py_callstack"]
    assert "No module named 'no_x'" in written


def test_the_termination_log_keeps_the_commands_words_and_fits():
    Path("log").write_text("mine")
    failure_report.write_termination_log("log", "é" * 5000)
    assert Path("log").read_text() == "mine\n" + "é" * 2045
    assert failure_report.termination_log_of({}) is None


def test_a_victims_error_file_is_dated_after_the_culprits_and_none_is_overwritten(tmp_path):
    def written(name, root_cause):
        finding = Finding("crash", "id", "words", root_cause=root_cause)
        write_error_file(str(tmp_path / name), finding)
        return json.loads(Path(name).read_text())

    def seconds(name, root_cause):
        return int(written(name, root_cause)["message"]["extraInfo"]["timestamp"])

    assert seconds("culprit", "user_code") < seconds("victim", "peer_lost")
    Path("own").write_text("7")
    assert written("own", "user_code") == 7


def test_the_kubernetes_recipe_fails_the_job_on_the_status_for_stop():
    spec = yaml.safe_load((ROOT / "examples/kubernetes/verdict-job.yaml").read_text())["spec"]
    (rule,) = [rule for rule in spec["podFailurePolicy"]["rules"] if rule["action"] == "FailJob"]
    (container,) = spec["template"]["spec"]["containers"]
    assert rule["onExitCodes"]["values"] == [EXIT_STATUSES["stop"]]
    assert rule["onExitCodes"]["containerName"] == container["name"]
    assert container["command"][:3] == ["recorders", "run", "--exit-verdict"]
