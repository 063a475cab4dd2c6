"""A measured loader passes for the original."""

import copy
import gc
import inspect
import pickle
import weakref
from collections.abc import Iterator, Sized
from pathlib import Path

import pytest

from recorders import measurement
from tests.trainer_hooks import checks, harness
from trainer_hooks import loop
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
DATA = torch.arange(24.0).reshape(6, 4)


def train(batches, optimizer, model):
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def finished():
    measurement.shutdown()
    return harness.summary()


def test_a_measured_loader_has_the_type_and_shares_the_state_of_the_original(optimizer, model):
    original = DataLoader(DATA, batch_size=2)
    loader = measure(original, optimizer, model, run="job")
    loader.epoch = 3

    assert issubclass(type(loader), DataLoader)
    assert loader.__class__ is DataLoader
    assert isinstance(loader, loop.Loop)
    assert (original.epoch, vars(loader), repr(loader)) == (3, vars(original), repr(original))
    assert inspect.signature(loader.__init__) == inspect.signature(original.__init__)
    assert not callable(loader)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3


@pytest.mark.parametrize("original", [[1, 2], (1, 2), range(2), "ab", {1: 2}, iter([1]), DATA])
def test_a_built_in_iterable_has_the_protocols_that_it_had(original):
    measured = loop.measure(original, run="job")

    for protocol in (Sized, Iterator):
        assert isinstance(measured, protocol) == isinstance(original, protocol)
    # Native code would take the word of `__class__` that this is a tensor, and crash.
    assert isinstance(measured, type(original)) == (original is not DATA)


def test_a_measured_generator_is_its_own_iterator():
    measured = loop.measure((letter for letter in "abc"), run="job")

    assert [next(measured) for _ in range(3)] == ["a", "b", "c"]
    assert finished().kept_steps == 3


@pytest.mark.parametrize(
    "remake",
    [
        copy.copy,
        copy.deepcopy,
        lambda loader: pickle.loads(pickle.dumps(loader)),
        lambda loader: type(loader)(loader.dataset, batch_size=loader.batch_size),
    ],
)
def test_a_copied_or_rebuilt_loader_is_a_loader_and_is_measured(remake, optimizer, model):
    loader = measure(DataLoader(DATA, batch_size=2), optimizer, model, run="job")
    twin = remake(loader)
    train(twin, optimizer, model)

    assert isinstance(twin, DataLoader)
    assert vars(twin) is not vars(loader)
    assert finished().phase_counts["data_loading"] >= 3
    checks.recorded_once(3)


def test_a_pickle_of_the_loader_does_not_hold_the_model(optimizer, model):
    loader = measure(DataLoader(DATA), optimizer, model, run="job")

    assert b"Linear" not in pickle.dumps(loader)


def test_random_numbers_are_drawn_when_the_original_draws_them(optimizer, model):
    def drawn(loader):
        torch.manual_seed(0)
        iterator = iter(loader)
        return torch.rand(1).item(), [batch.tolist() for batch in iterator], len(iterator)

    original = DataLoader(DATA, shuffle=True)
    assert drawn(original) == drawn(measure(original, optimizer, model, run="job"))


def test_the_iterator_goes_on_after_a_bad_sample(optimizer, model):
    iterator = iter(measure(DataLoader([1, None, 3]), optimizer, model, run="job"))
    next(iterator)
    with pytest.raises(TypeError):
        next(iterator)

    assert next(iterator) == 3


@pytest.mark.slow
def test_measuring_neither_finalizes_nor_registers_nor_keeps_the_original():
    events = []

    class Closing:
        def __iter__(self):
            return iter("ab")

        def __del__(self):
            events.append("closed")

    class Registered(Closing):
        def __init_subclass__(cls):
            events.append("registered")

    originals = [Closing(), Registered()]
    assert [list(loop.measure(original, run="job")) for original in originals] == [["a", "b"]] * 2
    gc.collect()
    assert events == []
    measured = loop.measure(originals.pop(0))
    del measured, originals
    assert events == ["closed"] * 2


@pytest.mark.slow
def test_a_finished_loop_does_not_keep_its_model_alive():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    train(measure(DATA, optimizer, model, run="job"), optimizer, model)
    references = [weakref.ref(model), weakref.ref(optimizer)]
    del model, optimizer
    gc.collect()
    gc.collect()

    assert [reference() for reference in references] == [None, None]


def test_a_stateful_loader_resumes_from_a_distributed_checkpoint(optimizer, model):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    import torch.distributed.checkpoint as dcp

    loader, fresh = (measure(stateful(DATA), optimizer, model, run="job") for _ in range(2))
    iterator = iter(loader)
    train([next(iterator), next(iterator)], optimizer, model)
    dcp.save({"loader": loader}, checkpoint_id="saved")
    dcp.load({"loader": fresh}, checkpoint_id="saved")

    assert iterator.state_dict()["_num_yielded"] == 2
    assert torch.equal(next(iter(fresh))[0], DATA[2])


@pytest.mark.slow
def test_accelerate_prepares_a_measured_loader_and_the_steps_are_seen(optimizer, model):
    accelerate = pytest.importorskip("accelerate")
    loader = measure(DataLoader(DATA), optimizer, model, run="job")
    loader, optimizer, model = accelerate.Accelerator().prepare(loader, optimizer, model)
    for _ in range(2):
        train(loader, optimizer, model)

    summary = finished()
    assert isinstance(loader, accelerate.data_loader.DataLoaderShard)
    assert summary.kept_steps == 12
    assert summary.phase_counts["data_loading"] == 2 * (6 + 2)
    assert not summary.warnings


def test_a_measured_loader_that_the_loop_does_not_read_is_reported(optimizer, model):
    loader = DataLoader(DATA)
    measure(loader, optimizer, model, run="job")
    for _ in range(2):
        train(loader, optimizer, model)

    assert any("Call measure() last" in warning for warning in finished().warnings)


@pytest.mark.slow
def test_accelerate_skips_batches_of_a_measured_loader(optimizer, model):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator()
    loader = measure(accelerator.prepare(DataLoader(DATA)), optimizer, model, run="job")
    rest = accelerator.skip_first_batches(loader, 2)
    train(rest, optimizer, model)
    train(loader, optimizer, model)

    assert isinstance(rest, accelerate.data_loader.DataLoaderShard)
    summary = finished()
    assert summary.kept_steps == 4 + 6
    assert summary.phase_counts["data_loading"] == (4 + 2) + (6 + 2)


@pytest.mark.slow
def test_lightning_fabric_rebuilds_a_measured_loader_and_it_is_still_measured(optimizer, model):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    loader = measure(DataLoader(DATA, batch_size=2), optimizer, model, run="job")
    fabric.strategy.distributed_sampler_kwargs = {"num_replicas": 3, "rank": 0}
    train(fabric.setup_dataloaders(loader), optimizer, model)

    assert finished().phase_counts["data_loading"] >= 1
    checks.recorded_once(1)


@pytest.mark.slow
def test_an_iterator_that_is_kept_in_a_global_raises_nothing_at_exit():
    Path("job.py").write_text("""
import sys, torch
from trainer_hooks import loop, pytorch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
sys.kept = iter(loop.measure("abc"))
next(sys.kept)
torch.kept = kept = iter(pytorch.measure(torch.ones(4, 4), optimizer, model))
model(next(kept)).sum().backward()
optimizer.step()
next(kept)
""")

    assert "Exception ignored" not in harness.run("job.py").stderr
    assert checks.outcomes() == ["completed"]
