"""The Monarch hook, with real actors in real processes."""

from pathlib import Path

import pytest

import recorders
from recorders import Event
from tests.support import ROOT, eventually, python
from tests.trainer_hooks import harness

SCRIPT = Path(__file__).with_name("actors.py")


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("ENABLE_OTEL_METRICS", "false")
    monkeypatch.setenv("ENABLE_OTEL_TRACING", "false")


def marks(event, run=harness.RUN):
    return [
        (job.rank, entry.details["actor"], entry.details["endpoint"])
        for job, entry in recorders.read_entries(Path("runs", run))
        if entry.event is event
    ]


@pytest.mark.slow
def test_every_kind_of_endpoint_is_marked_and_the_caller_logs_before_it_raises():
    log = harness.run(SCRIPT, "calls").stderr

    assert set(marks(Event.START_CALL)) == {
        *(
            (rank, "trainer", name)
            for rank in (0, 1)
            for name in ("__init__", "scale", "inherited")
        ),
        (1, "trainer", "ask"),
        *((rank, "server", "__init__") for rank in (0, 1)),
        *((0, "server", name) for name in ("add", "echo", "open", "wait_then_fail")),
    }
    assert set(marks(Event.FAILURE)) == {
        (1, "trainer", "inherited"),
        (0, "server", "wait_then_fail"),
    }
    line = "A call to actor trainer, endpoint inherited, ended in ActorError from KeyError."
    assert log.index(line) < log.index("raised ActorError")
    assert "actor server, endpoint wait_then_fail, ended in ActorError from ValueError" in log
    (attempt,) = harness.summary().attempts
    assert (attempt.outcome, attempt.world_size) == ("completed", 2)
    assert Path("cleaned-0").exists() and Path("cleaned-1").exists()


@pytest.mark.slow
def test_actors_that_the_controller_leaves_running_are_no_crash():
    harness.run(SCRIPT, "left_running")

    assert eventually(lambda: harness.summary().outcome != "running")
    assert (harness.summary().outcome, harness.summary().findings) == ("completed", ())


@pytest.mark.slow
def test_an_actor_killed_inside_an_endpoint_is_reported_with_actor_and_endpoint():
    log = harness.run(SCRIPT, "killed").stderr

    line = "A call to actor trainer, endpoint crash, ended in SupervisionError."
    assert log.index(line) < log.index("raised SupervisionError")
    (finding,) = harness.summary().findings
    assert (finding.kind, finding.rank) == ("crash", 1)
    assert (finding.actor, finding.endpoint) == ("trainer", "crash")


@pytest.mark.slow
def test_misuse_says_what_to_write():
    result = python("""
        import sys, pytest
        from recorders import ConfigError
        from trainer_hooks import jax, keras
        from trainer_hooks.monarch import measured, watched
        assert not {"jax", "keras", "monarch"} & set(sys.modules)

        from monarch.actor import Actor
        with pytest.raises(ConfigError, match="with parentheses"):
            measured(type("Trainer", (Actor,), {}))
        with pytest.raises(ConfigError, match="subclass of monarch's Actor"):
            measured()(dict)
        with pytest.raises(ConfigError, match="procs.spawn"):
            watched("trainer")
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_example_runs():
    harness.run(ROOT / "examples" / "monarch_actors.py")

    assert harness.summary("monarch-example").kept_steps == 10
    assert marks(Event.FAILURE, "monarch-example") == [(1, "trainer", "evaluate")]
