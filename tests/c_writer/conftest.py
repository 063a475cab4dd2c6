"""These tests need the C writer. The rest of the suite runs with either writer."""

import pytest

from recorders.capture import hot_path, ring_writer
from recorders.capture.ring_writer import RingWriter
from recorders.journal.ring import Ring


@pytest.fixture(autouse=True, scope="session")
def _needs_the_c_writer():
    if hot_path.python_reason:
        pytest.skip(hot_path.python_reason)


@pytest.fixture
def writer():
    """An attached writer with a small ring, and no thread behind it."""
    attached = RingWriter(Ring.in_memory(512), lambda reason: None)
    ring_writer.attach(attached)
    yield attached
    ring_writer.attach(None)
