"""Who starts and ends the measurement, and how a program ends after training has returned."""

import threading

import pytest

from recorders import Event, measurement
from tests.support import python
from tests.trainer_hooks import checks, harness
from trainer_hooks._common.session import Session, is_training, job_continued

TRAIN = """
import sys
from recorders import Event, measurement
from trainer_hooks._common.session import Session

session = Session(run="job")
session.start_training(("<module>",))
measurement.record(Event.START_STEP, 1)
session.end_training()
"""


def train(session):
    assert session.start_training(("train",))
    measurement.record(Event.START_STEP, 1)
    session.end_training()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "outcome"),
    [("pass", 0, "completed"), ("1 / 0", 1, "failed"), ("sys.exit(3)", 3, "failed")],
)
def test_the_outcome_is_that_of_the_program_after_training_has_returned(ending, status, outcome):
    result = python(TRAIN + ending)

    assert result.returncode == status, result.stderr
    assert checks.outcomes() == [outcome]
    assert harness.summary().kept_steps == 1


@pytest.mark.slow
def test_nothing_raises_when_the_interpreter_has_cleared_the_modules():
    result = python(
        """
        import os
        from trainer_hooks._common import session as module

        class Last:
            def __init__(self):
                self.session = module.Session(run="job")
                self.session.start()
                self.failing = module.guarded(lambda: 1 / 0)
                self.globals = vars(module)
                self.write = os.write

            def __del__(self):
                for name in list(self.globals):
                    if not name.startswith("__"):
                        self.globals[name] = None
                self.session.end()
                self.session.end_training()
                self.session.start()
                self.failing()
                self.write(1, b"active" if self.session.active else b"inactive")

        last = Last()
        """
    )

    assert (result.returncode, result.stdout, result.stderr) == (0, "inactive", "")


def test_a_call_that_was_left_without_a_word_does_not_block_the_next():
    def fit():
        return Session(run="job").start_training(("fit",))

    assert fit()
    assert not is_training()
    assert fit()


def test_of_calls_that_start_together_on_threads_exactly_one_is_measured():
    barrier = threading.Barrier(4)
    measured = []

    def fit():
        barrier.wait()
        measured.append(Session(run="job").start_training(("fit",)))
        barrier.wait()

    threads = [threading.Thread(target=fit) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert sorted(measured) == [False, False, False, True]


def test_a_save_long_after_the_end_is_no_part_of_the_job():
    train(Session(run="job", stall_after_seconds=0.001))
    threading.Event().wait(0.01)
    with job_continued(), measurement.phase("checkpoint_save"):
        pass
    measurement.shutdown()

    assert not checks.counts()["RESUME_JOB"]
    assert "checkpoint_save" not in harness.summary().phase_counts
