"""A store's SDK leaves the trainer's random generators and signals alone, also when it retries."""

import pytest

from tests.support import python
from tests.support.failing_server import FailingServer

JOB = """
import os, random, signal, sys, time, urllib.request
import numpy
from recorders import Event, measurement

directory, url, imported_first = sys.argv[1:]
if imported_first:
    import gcsfs.core, s3fs
random.seed(0)
numpy.random.seed(0)
before = random.getstate(), numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2]
measurement.initialize(dir=directory, run="job", shutdown_seconds=0.2)
measurement.record(Event.START_STEP, 1)
while urllib.request.urlopen(url + "/retried").read() != b"True":
    time.sleep(0.1)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.kill(os.getpid(), signal.SIGTERM)
measurement.shutdown()
after = random.getstate(), numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2]
print(before == after, signal.sigpending() == {signal.SIGTERM})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "failure", "imported_first"),
    [("gs", "busy", ""), ("gs", "reset", "yes"), ("s3", "busy", "yes"), ("s3", "reset", "")],
)
def test_a_failing_store_moves_no_generator_and_takes_no_signal(scheme, failure, imported_first):
    with FailingServer(failure) as server:
        arguments = (f"{scheme}://bucket/runs", server.url, imported_first)
        result = python(JOB, *arguments, env=server.store_environment())
    assert (result.returncode, result.stdout) == (0, "True True\n"), result.stderr
