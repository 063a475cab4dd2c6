"""The tests that every sampler must pass."""

from __future__ import annotations

import os
import random
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

import pytest

from recorders.config.load import load_config
from recorders.config.recorder_names import recorder_name
from recorders.errors import ConfigError
from recorders.job.model import Job
from recorders.samplers.base import MAX_READINGS, Reading, Sampler
from recorders.samplers.registry import create_samplers
from recorders.samplers.trial import start_sampler_trial

_Make = Callable[[], Sampler]


class SamplerConformance:
    """Subclass this as `TestSomething` where pytest finds it, and set `sampler_type`.

    Set `sampler_spec` too, or define a fixture of that name. What the sampler reads must be there:
    these tests ask for at least one reading, and that no call fails.
    """

    sampler_type: ClassVar[str]
    #: How long the sampler may take over a few samples.
    deadline_seconds: ClassVar[float] = 60.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        spec = vars(cls).get("sampler_spec")
        if isinstance(spec, dict | list | tuple | str):
            fixture = pytest.fixture(name="sampler_spec")(lambda self: spec)
            setattr(cls, "sampler_spec", fixture)  # noqa: B010

    @pytest.fixture
    def sampler_spec(self) -> Any:
        """The sampler's options."""
        return {}

    @pytest.fixture
    def make_sampler(self, sampler_spec: Any) -> _Make:
        """Builds a new sampler, as `initialize` does."""
        keys = {"sampler_type": self.sampler_type, "sampler_spec": sampler_spec}
        config = load_config(None, keys, {})
        job = Job(run="conformance", host="host-0", pid=os.getpid())
        return lambda: create_samplers(config, job)[recorder_name(self.sampler_type)]

    def _run(self, sampler: Sampler, samples: int = 3) -> list[list[Reading]]:
        return start_sampler_trial(sampler, samples, self.deadline_seconds)()

    def test_the_constructor_only_validates(self, make_sampler: _Make) -> None:
        def refuse(*arguments: object) -> None:
            pytest.fail("The constructor started a thread or connected. Do that in sample().")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            patch.setattr(socket.socket, "connect", refuse)
            make_sampler()

    def test_an_unknown_option_is_refused(self) -> None:
        keys = {"sampler_type": self.sampler_type, "sampler_spec": {"no_such_option": 1}}
        with pytest.raises(ConfigError, match="no_such_option"):
            create_samplers(load_config(None, keys, {}), Job(run="conformance"))

    def test_it_gives_valid_readings_on_another_thread(self, make_sampler: _Make) -> None:
        assert any(self._run(make_sampler())), "It gave no reading."

    def test_a_sample_has_each_reading_once(self, make_sampler: _Make) -> None:
        for sample in self._run(make_sampler()):
            counts = Counter((reading.name, reading.device) for reading in sample)
            repeated = [key for key, count in counts.items() if count > 1]
            assert not repeated, f"{repeated} came twice. Tell them apart by `device`."

    def test_its_names_and_devices_recur(self, make_sampler: _Make) -> None:
        samples = self._run(make_sampler(), samples=6)
        keys = [{(reading.name, reading.device) for reading in sample} for sample in samples]
        assert len(set().union(*keys)) <= MAX_READINGS
        new_counts = [len(keys[index].difference(*keys[:index])) for index in range(2, len(keys))]
        assert not all(new_counts), "Every sample had a new name or device."

    def test_a_ratio_is_from_zero_to_one(self, make_sampler: _Make) -> None:
        for sample in self._run(make_sampler()):
            for reading in sample:
                assert not reading.name.endswith("_ratio") or 0 <= reading.value <= 1, reading

    def test_it_can_be_closed_before_any_sample(self, make_sampler: _Make) -> None:
        assert self._run(make_sampler(), samples=0) == []

    def test_it_leaves_the_process_as_it_found_it(self, make_sampler: _Make) -> None:
        def state() -> dict[str, object]:
            cuda = sys.modules.get("torch.cuda")
            return {
                "random": random.getstate(),
                "directory": os.getcwd(),
                "environment": dict(os.environ),
                "handlers": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
                "cuda": bool(cuda and cuda.is_initialized()),
            }

        before = state()
        threads = set(threading.enumerate())
        self._run(make_sampler())
        after = state()
        assert not [name for name in before if before[name] != after[name]]
        left = [thread for thread in threading.enumerate() if thread not in threads]
        assert all(thread.daemon for thread in left), "A thread of its would hold up the exit."
