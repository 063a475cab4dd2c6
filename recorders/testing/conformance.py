"""The tests that every recorder must pass."""

from __future__ import annotations

import math
import os
import random
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pytest

from recorders.base import Recorder, Update
from recorders.config.load import load_config
from recorders.config.recorder_names import recorder_name
from recorders.errors import ConfigError
from recorders.events import Entry, Event
from recorders.job.model import Job
from recorders.registry import create_recorders
from recorders.summary import Finding, Summary
from recorders.testing.sample_updates import failed_updates, sample_updates, start_trial

_AWKWARD = 'a "b"\n<c> \x1b[31m\\ é'
_Make = Callable[[], Recorder]
_Flap = Callable[[], Callable[[], object]]


class RecorderConformance:
    """Subclass this as `TestSomething` where pytest finds it, and set `recorder_type`.

    Set `recorder_spec` too, or define a fixture of that name if it needs a server or a directory.
    The backend must work: these tests ask that no export fails.
    """

    recorder_type: ClassVar[str]
    #: How long the recorder may take over one short run.
    deadline_seconds: ClassVar[float] = 60.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        spec = vars(cls).get("recorder_spec")
        if isinstance(spec, dict | list | tuple | str):
            fixture = pytest.fixture(name="recorder_spec")(lambda self: spec)
            setattr(cls, "recorder_spec", fixture)  # noqa: B010

    @pytest.fixture
    def recorder_spec(self) -> Any:
        """The recorder's options."""
        return {}

    @pytest.fixture
    def make_recorder(self, recorder_spec: Any) -> _Make:
        """Builds a new recorder, as `initialize` does."""
        keys = {"recorder_type": self.recorder_type, "recorder_spec": recorder_spec}
        config = load_config(None, keys, {})
        return lambda: create_recorders(config)[recorder_name(self.recorder_type)]

    @pytest.fixture
    def sample_job(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Job:
        """A leader with a run of its own, in an empty working directory."""
        monkeypatch.chdir(tmp_path)
        return Job(run=f"conformance-{uuid.uuid4().hex[:8]}", host="host-0", pid=os.getpid())

    @pytest.fixture
    def flap_backend(self) -> _Flap | None:
        """Override it to test retrying. Without it, the backend stays healthy throughout.

        It is a function that makes the backend refuse its next request with a temporary error, and
        returns another that says whether the news of a failed run has arrived since.
        """
        return None

    def _run(self, recorder: Recorder, updates: Iterable[Update]) -> None:
        start_trial(recorder, updates, self.deadline_seconds)()

    def test_the_constructor_only_validates(
        self, make_recorder: _Make, sample_job: Job, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        done: list[str] = []
        this_thread = threading.get_ident()

        def watch(owner: Any, name: str) -> None:
            real = getattr(owner, name)

            def spy(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == this_thread:
                    done.append(f"{owner.__name__}.{name}")
                return real(*args, **kwargs)

            monkeypatch.setattr(owner, name, spy)

        watch(threading.Thread, "start")
        watch(socket.socket, "connect")
        watch(socket.socket, "bind")
        files = set(Path().rglob("*"))
        make_recorder()
        done += [f"wrote {path}" for path in set(Path().rglob("*")) - files]
        assert not done, f"The constructor runs inside initialize(). Move this to export: {done}"

    def test_a_misspelt_option_is_refused(self, recorder_spec: Any) -> None:
        keys = {
            "recorder_type": self.recorder_type,
            "recorder_spec": recorder_spec,
            "overlay": {"recorder_spec": {"no_such_option": "1"}},
        }
        with pytest.raises(ConfigError, match="no_such_option"):
            create_recorders(load_config(None, keys, {}))

    def test_the_default_interval_is_positive(self, make_recorder: _Make, sample_job: Job) -> None:
        for world_size in (1, 16384):
            job = replace(sample_job, world_size=world_size)
            seconds = make_recorder().default_interval_seconds(job)
            assert 0 < seconds < math.inf, f"default_interval_seconds gave {seconds}"

    def test_close_needs_no_export_before_it(self, make_recorder: _Make, sample_job: Job) -> None:
        self._run(make_recorder(), [])

    def test_updates_with_nothing_in_them(self, make_recorder: _Make, sample_job: Job) -> None:
        empty = Update((), Summary(sample_job.run), sample_job)
        self._run(make_recorder(), [empty, empty, replace(empty, final=True)])

    def test_odd_values_and_names(self, make_recorder: _Make, sample_job: Job) -> None:
        metadata = {"a.b": 3, "a/b": _AWKWARD, "nested": {"x": [1, None]}, "long": "x" * 5000}
        values = {"nan": math.nan, "inf": math.inf, "train/loss": -1e30, _AWKWARD: 0.0}
        job = replace(sample_job, metadata=metadata)
        self._run(make_recorder(), sample_updates(job, values=values, phase=_AWKWARD))

    def test_a_rank_that_is_not_the_leader(self, make_recorder: _Make, sample_job: Job) -> None:
        job = replace(sample_job, rank=3, world_size=4, replica=3, leader=False)
        self._run(make_recorder(), sample_updates(job))

    def test_every_event_unpaired_and_a_job_that_fails(
        self, make_recorder: _Make, sample_job: Job
    ) -> None:
        findings = (Finding("crash", "c", _AWKWARD), Finding("hang", "h", "Stuck.", ongoing=True))
        first, last = sample_updates(sample_job, findings=findings, counters={"lost_events": 2})
        # A backlog that overflowed leaves ends without starts, and starts without ends.
        entries = [Entry(event, last.entries[0].time_ns) for event in reversed(Event)]
        stalled = replace(first, summary=replace(first.summary, stalled=True))
        failed = replace(last, entries=entries, summary=replace(last.summary, outcome="failed"))
        self._run(make_recorder(), [stalled, failed])

    def test_a_run_with_incidents_and_every_kind_of_finding(
        self, make_recorder: _Make, sample_job: Job
    ) -> None:
        self._run(make_recorder(), failed_updates(sample_job, text=_AWKWARD))

    def test_the_last_update_survives_a_flapping_backend(
        self, make_recorder: _Make, sample_job: Job, flap_backend: _Flap | None
    ) -> None:
        def updates() -> Iterator[Update]:
            first, last = failed_updates(sample_job)
            yield first
            if flap_backend:
                checks.append(flap_backend())
            yield last

        checks: list[Callable[[], object]] = []
        state = random.getstate()
        self._run(make_recorder(), updates())
        assert all(has_arrived() for has_arrived in checks), "The last update was lost."
        if flap_backend:
            assert random.getstate() == state, "Retrying drew from the global random."

    def test_a_second_life_in_one_process(self, make_recorder: _Make, sample_job: Job) -> None:
        for run in (sample_job.run, f"{sample_job.run}-again"):
            self._run(make_recorder(), sample_updates(replace(sample_job, run=run)))

    def test_it_leaves_the_application_alone(
        self, make_recorder: _Make, sample_job: Job, capfd: pytest.CaptureFixture[str]
    ) -> None:
        def state() -> dict[str, object]:
            return {
                "the global random state": random.getstate(),
                "the working directory": os.getcwd(),
                "the signal handlers": [
                    signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)
                ],
            }

        def lingering() -> list[str]:
            return [t.name for t in threading.enumerate() if not t.daemon and t not in threads]

        before = state()
        threads = threading.enumerate()
        capfd.readouterr()
        recorder = make_recorder()
        updates = list(sample_updates(sample_job, values={"loss": 1.0}))
        if not recorder.reads_entries:
            updates = [replace(update, entries=_Unread()) for update in updates]
        self._run(recorder, updates)
        changed = [name for name, value in state().items() if value != before[name]]
        assert not changed, f"The recorder changed {' and '.join(changed)}."
        printed = capfd.readouterr().out
        assert not printed, f"Standard output is the application's, but it got {printed!r}"
        deadline = time.monotonic() + 2
        while lingering() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not lingering(), f"These threads would keep the process alive: {lingering()}"

    def test_a_real_job(self, recorder_spec: Any, sample_job: Job) -> None:
        from recorders import measurement

        name = recorder_name(self.recorder_type)
        with measurement.initialize(
            recorder_type=self.recorder_type,
            recorder_spec=recorder_spec,
            run=sample_job.run,
            dir="runs",
            shutdown_seconds=self.deadline_seconds,
        ) as running:
            for step in range(20):
                with measurement.phase("data_loading"):
                    pass
                measurement.record(Event.START_STEP, step)
                with measurement.section("forward"), measurement.call(actor="a", endpoint="e"):
                    time.sleep(0.001)
                measurement.record(Event.END_STEP, step, loss=1 / (step + 1))
        summary = running.summary()
        assert summary.last_step == 19, f"The job was cut short: {summary}"
        problems = {k: n for k, n in summary.counters.items() if k.startswith(f"{name}.") and n}
        assert not problems, f"The recorder had problems: {problems}"


class _Unread(Sequence[Entry]):
    """The entries of a recorder that promised not to read them."""

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Entry]:
        raise AssertionError("reads_entries is False, so update.entries is always empty.")

    def __getitem__(self, index: Any) -> Any:
        return list(self)
