"""The same with real tensors."""

import threading
import weakref

import pytest

from recorders import Event, measurement
from tests.support import eventually
from tests.support.recording import entries, only, start, summary, train

torch = pytest.importorskip("torch")


def test_a_step_may_be_a_tensor():
    start()
    for step in (torch.tensor(3), torch.tensor([4]), torch.tensor(5.0), torch.ones(2)):
        measurement.record(Event.START_STEP, step)
    assert [entry.step for entry in only(Event.START_STEP)] == [3, 4, 5, None]


def test_a_loss_is_read_elsewhere_and_its_graph_is_let_go_at_once():
    readers = []

    class Watched(torch.Tensor):
        def __float__(self):
            readers.append(threading.current_thread())
            return super().__float__()

        item = __float__

    start(drain_seconds=60)
    weights = torch.ones(3, requires_grad=True)
    loss, plain = (weights * 2).sum().as_subclass(Watched), torch.tensor(0.5, dtype=torch.bfloat16)
    train([0], loss=loss, plain=plain, vector=weights)
    graph, plain = weakref.ref(weights), weakref.ref(plain)
    del loss, weights
    assert graph() is None
    assert summary().values == {"loss": 6.0, "plain": 0.5}
    assert readers and threading.current_thread() not in readers
    eventually(lambda: plain() is None)


@pytest.mark.slow
def test_a_tensor_changed_in_place_never_gives_a_later_steps_value():
    start(drain_seconds=0.01)
    total = torch.zeros(())
    for step in range(2000):
        total += 1
        train([step], total=total)
    read = {entry.step: entry.values["total"] for entry in entries() if entry.values}
    assert read[1999] == 2000 and all(value == step + 1 for step, value in read.items())
    assert len(read) + summary().counters["dropped_values"] == 2000


@pytest.mark.slow
def test_a_tensor_that_is_being_changed_while_it_is_read_gives_no_value():
    # The first element changes at once, and PyTorch counts that when it has done all the others.
    start(drain_seconds=0.002)
    totals = torch.zeros(4_000_000)
    for step in range(200):
        totals += 1
        train([step], total=totals[0])
    read = {entry.step: entry.values["total"] for entry in entries() if entry.values}
    assert read[199] == 200 and all(value == step + 1 for step, value in read.items())
