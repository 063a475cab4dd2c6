"""`recorders import --by-run` takes many runs in one call."""

from pathlib import Path

import pytest

from recorders.journal.stores.local import Directory
from tests.support.jsonl_runs import T0, as_bytes, imported, invoke, restarted, steps, summary


def import_files(contents, *args, status=0):
    for name, lines in contents.items():
        Path(name).write_bytes(as_bytes(lines))
    return invoke("import", *contents, "--into", "runs", "--by-run", *args, status=status).output


def elapsed_by_run():
    return {path.name: summary(path)["elapsed_seconds"] for path in Path("runs").iterdir()}


def journals(directory):
    return {path.name: path.read_bytes() for path in Path(directory).rglob("*.journal")}


def test_each_run_gets_the_journals_that_it_would_get_alone():
    runs = {"a": [item | {"run": "a"} for item in restarted()], "b": steps(0, 1, 3, run="b")}
    together = sorted(runs["a"] + runs["b"], key=lambda item: item["time"])
    output = import_files({"first": together[:100], "second": together[100:]})
    assert "Imported 289 events into 2 runs in runs." in output
    for name, lines in runs.items():
        imported(lines, f"alone/{name}")
        assert journals(f"runs/{name}") == journals(f"alone/{name}")
    assert "Imported 0 events" in import_files({"again": together})


def test_lines_without_a_run_take_their_files_run_or_else_its_name():
    import_files({"x.jsonl": restarted(run="named"), "llama-3.1.jsonl": steps(0, 1, 3)})
    assert elapsed_by_run() == {"named": 170, "llama-3.1": 3}


def test_exports_of_several_runs_are_kept_apart():
    imported(restarted(), "old/a")
    imported(steps(0, 1, 3), "old/b")
    text = invoke("export", "old/a").stdout + invoke("export", "old/b").stdout
    invoke("import", "-", "--into", "runs", "--by-run", input=text)
    assert elapsed_by_run() == {"a": 170, "b": 3}


def test_a_goodput_log_of_several_jobs_gives_a_run_for_each():
    log = [{"textPayload": "unrelated"}]
    for job, seconds in (("a", 10), ("b", 20)):
        log.append({"jsonPayload": {"job_name": job, "job_start_time": T0}})
        log.append({"jsonPayload": {"job_name": job, "job_end_time": T0 + seconds}})
    assert "Skipped 1 record" in import_files({"log.json": log})
    assert elapsed_by_run() == {"a": 10, "b": 20}


def test_one_run_can_be_chosen():
    import_files({"all": steps(0, 1, 2, run="a") + steps(0, 1, 3, run="b")}, "--run", "b")
    assert elapsed_by_run() == {"b": 3}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (steps(0, 1, 1, run="b") + steps(5, 2, 2), 'each line needs its "run"'),
        (steps(0, 1, 1, run="../out"), "cannot be a directory's name"),
        ([{"time": "soon", "event": "END_JOB", "run": "b"}], "line 3"),
    ],
)
def test_a_fault_in_one_run_imports_none(more, cause):
    assert cause in import_files({"all": steps(0, 1, 1, run="a") + more}, status=2)
    assert [path.name for path in Path().iterdir()] == ["all"]


def test_standard_input_has_no_name_to_give_a_run():
    result = invoke(
        "import", "-", "--into", "runs", "--by-run", input=as_bytes(restarted()), status=2
    )
    assert "without --by-run" in result.output


def test_a_write_that_fails_in_the_last_run_undoes_the_first(monkeypatch):
    create = Directory.create

    def failing(self, name, data):
        if self.location.endswith("/b"):
            raise OSError(28, "No space left on device")
        create(self, name, data)

    monkeypatch.setattr(Directory, "create", failing)
    lines = steps(0, 1, 2, run="a") + steps(0, 1, 3, run="b")
    assert "No space left" in import_files({"all": lines}, status=2)
    assert not journals("runs")
