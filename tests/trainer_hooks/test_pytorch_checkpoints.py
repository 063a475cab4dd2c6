"""Saves and loads are timed without being marked."""

import io
import pickle

import pytest

from recorders import measurement
from tests.trainer_hooks import harness
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")


def train(batches, optimizer, model):
    for batch in measure(batches, optimizer, model, run="job"):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def saves_and_restores():
    measurement.shutdown()
    counts = harness.summary().phase_counts
    return counts.get("checkpoint_save", 0), counts.get("checkpoint_restore", 0)


@pytest.mark.parametrize(
    ("state", "count"),
    [
        (lambda model: model.state_dict(), 1),
        (lambda model: model, 1),
        (lambda model: {"epoch": 1, "nets": [model.state_dict()]}, 1),
        (lambda model: {"a.weight": model.weight}, 1),
        (lambda model: {"predictions": torch.ones(3)}, 0),
        (lambda model: torch.ones(3), 0),
    ],
)
def test_torch_save_and_load_are_timed_if_they_carry_a_model(state, count, optimizer, model):
    for _ in train(torch.ones(1, 4), optimizer, model):
        torch.save(state(model), "saved.pt")
        torch.load("saved.pt", weights_only=False)

    assert saves_and_restores() == (count, count)


def test_save_and_load_are_timed_when_they_were_imported_by_name(optimizer, model):
    from torch import load, save

    for _ in train(torch.ones(1, 4), optimizer, model):
        save(model.state_dict(), "saved.pt")
        load("saved.pt", weights_only=True)

    assert saves_and_restores() == (1, 1)


def test_a_model_that_is_saved_whole_during_an_epoch_holds_nothing_of_ours(optimizer, model):
    saved = io.BytesIO()
    for _ in train(torch.ones(2, 4), optimizer, model):
        torch.save(model, saved)

    assert b"trainer_hooks" not in saved.getvalue()
    measurement.shutdown()
    assert sum(entry.name == "forward" for entry in harness.entries()) == 4


def test_a_call_inside_a_phase_or_the_loader_is_not_timed_again(optimizer, model):
    torch.save(model.state_dict(), "saved.pt")

    def batches():
        yield torch.load("saved.pt", weights_only=True)["weight"]

    for _ in train(batches(), optimizer, model):
        with measurement.phase("checkpoint_save"):
            torch.save(model.state_dict(), "saved.pt")

    assert saves_and_restores() == (1, 0)


@pytest.mark.slow
def test_distributed_checkpoints_are_timed_and_an_async_write_is_background(optimizer, model):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import save as imported_earlier

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        for _ in train(torch.ones(1, 4), optimizer, model):
            dcp.save(model.state_dict(), checkpoint_id="a")
            imported_earlier(model.state_dict(), checkpoint_id="b")
            dcp.async_save(model.state_dict(), checkpoint_id="c").result()
            dcp.load(model.state_dict(), checkpoint_id="c")
    finally:
        torch.distributed.destroy_process_group()

    assert saves_and_restores() == (3, 1)
    assert set(harness.summary().background_seconds) == {"checkpoint_save"}


@pytest.mark.slow
def test_accelerate_s_state_is_one_save_and_one_restore(optimizer, model):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    optimizer, model = accelerator.prepare(optimizer, model)
    for _ in train(torch.ones(1, 4), optimizer, model):
        accelerator.save_state("saved")
        accelerator.load_state("saved")

    assert saves_and_restores() == (1, 1)


def test_the_functions_are_put_back_unless_the_user_has_set_others(optimizer, model, monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)
    original = torch.save
    measure(None, optimizer, model, run="job")
    ours = torch.load
    torch.load = theirs = lambda path: ours(path, weights_only=True)
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save is not original
    measurement.shutdown()

    assert (torch.save, torch.load) == (original, theirs)
    with measurement.initialize(run="later"):
        torch.save(model.state_dict(), "saved.pt")
        torch.load("saved.pt")
    assert not harness.summary("later").phase_counts.get("checkpoint_restore")
