"""`record`, `phase` and `section` inside a function that `torch.compile` traces."""

import pytest

from recorders import Event, measurement
from tests.support.recording import only, start

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Dynamo")]


def double(tensor):
    measurement.record(Event.VALUES, 1, rate=0.5)
    return tensor * 2


def test_record_breaks_no_graph_without_a_measurement_and_records_each_call_with_one():
    torch.compiler.reset()
    assert torch.compile(double, backend="eager", fullgraph=True)(torch.ones(1)) == 2
    compiled = torch.compile(double, backend="eager")
    assert compiled(torch.ones(1)) == 2
    start()
    for _ in range(3):
        assert compiled(torch.ones(1)) == 2
    assert [entry.values for entry in only(Event.VALUES)] == [{"rate": 0.5}] * 3


def in_blocks(tensor):
    with measurement.phase("evaluation"), measurement.section("attention"):
        return tensor * 2


def test_blocks_break_no_graph_without_a_measurement_and_record_each_call_with_one():
    torch.compiler.reset()
    in_blocks(torch.ones(1))  # Now the blocks are cached.
    assert torch.compile(in_blocks, backend="eager", fullgraph=True)(torch.ones(1)) == 2
    compiled = torch.compile(in_blocks, backend="eager")
    assert compiled(torch.ones(1)) == 2
    start()
    for _ in range(3):
        assert compiled(torch.ones(1)) == 2
    assert [entry.name for entry in only(Event.END_SECTION)] == ["attention"] * 3
