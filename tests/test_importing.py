"""Importing does nothing, and starting loads little."""

import json
import typing

import pytest

from recorders import Summary, Update, measurement
from tests.support import python

HEAVY = {"absl", "yaml", "rich", "click", "numpy", "torch", "jax", "google", "grpc", "fsspec"}
HEAVY |= {"opentelemetry", "prometheus_client", "asyncio", "subprocess", "socket", "plotly"}


@pytest.mark.slow
def test_importing_opens_starts_and_hooks_nothing(tmp_path):
    result = python(
        """
        import atexit, faulthandler, logging, os, signal, sys, threading

        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            hooks = sys.excepthook, sys.exit, threading.excepthook, faulthandler.is_enabled()
            process = threading.active_count(), os.listdir("/dev/fd"), dict(os.environ)
            return handlers, hooks, process, logging.root.handlers[:], logging.root.level

        def audit(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event.startswith(("socket.", "os.mkdir", "subprocess.", "_thread.")):
                print(event, args)

        sys.dont_write_bytecode, before = True, state()
        sys.addaudithook(audit)
        import recorders, trainer_hooks
        from recorders import Event, measurement
        measurement.record(Event.START_JOB)
        assert state() == before
        """,
        env={"HOME": str(tmp_path / "missing")},
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_whole_job_with_only_a_journal_loads_no_heavy_module():
    result = python("""
        import json, sys
        before = set(sys.modules)
        from recorders import Event, measurement
        for step in (0, 1):
            with measurement.initialize(run="job"):
                measurement.record(Event.START_STEP, step + 1, loss=1.0)
        print(json.dumps(sorted(set(sys.modules) - before)))
    """)
    loaded = json.loads(result.stdout)
    assert "recorders.measurement" in loaded and "importlib.metadata" not in loaded
    assert not {name.partition(".")[0] for name in loaded} & HEAVY


@pytest.mark.slow
def test_starting_with_only_a_journal_does_not_build_the_result_types():
    result = python("""
        import sys
        from recorders import measurement
        measurement.initialize(run="job")
        print([name for name in sys.modules if name.startswith("recorders.summary.")])
    """)
    assert result.stdout == "['recorders.summary.categories']\n"


def test_public_type_hints_name_the_result_types_although_those_load_late():
    assert typing.get_type_hints(Update)["summary"] is Summary
    assert typing.get_type_hints(measurement.Measurement.summary)["return"] is Summary
