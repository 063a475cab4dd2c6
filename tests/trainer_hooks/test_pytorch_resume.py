"""A resumed job goes on from the step that its checkpoint holds, however it saves and loads."""

import contextlib
import threading
from functools import partial
from pathlib import Path

import pytest

from recorders import measurement
from tests.trainer_hooks import harness
from tests.trainer_hooks.fake_time import fake_time
from trainer_hooks import pytorch
from trainer_hooks._torch.early_loads import EarlyLoads
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")
import trainer_hooks._torch.observers  # noqa: E402, F401

MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
#: The last is the clock that loading a `SlowToLoad` moves.
CLOCKS = []


def parts(kind=torch.optim.Adam):
    model = torch.nn.Linear(4, 1)
    return kind(model.parameters(), lr=0.01), model


def step(batch, optimizer, model):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def notes_are_written():
    for thread in threading.enumerate():
        if thread.name == "recorders-saved-steps":
            thread.join()


def save(name, optimizer, model):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{name}.pt")
    notes_are_written()


def load(name, optimizer, model):
    saved = torch.load(f"{name}.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def train_and_fail(optimizer, model, save=save):
    """Trains ten steps, and saves after the fourth and the eighth."""
    with (
        contextlib.suppress(OSError),
        measure(torch.randn(10, 2, 4), optimizer, model, run="job") as loader,
    ):
        for batch in loader:
            step(batch, optimizer, model)
            if loader.step % 4 == 0:
                save(loader.step, optimizer, model)
        raise OSError("node lost")


def train_to_the_end(loader, optimizer, model):
    notes_are_written()
    for batch in loader:
        step(batch, optimizer, model)
    measurement.shutdown()
    return harness.summary()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.SGD, MOMENTUM, torch.optim.Adam])
@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("saved_step", [4, 8])
def test_steps_go_on_from_the_checkpoint_that_is_restored(
    kind, loads_first, gives_model, saved_step
):
    train_and_fail(*parts(kind))
    optimizer, model = parts(kind)
    if loads_first:
        load(saved_step, optimizer, model)
    loader = measure(torch.randn(7, 2, 4), optimizer, model if gives_model else None, run="job")
    if not loads_first:
        load(saved_step, optimizer, model)

    summary = train_to_the_end(loader, optimizer, model)
    assert (summary.kept_steps, summary.redone_steps) == (saved_step + 7, 10 - saved_step)
    assert summary.attempts[1].first_step == saved_step + 1
    assert not summary.warnings


def test_a_resume_from_the_weights_alone_keeps_the_steps_that_they_hold():
    def save_weights(name, optimizer, model):
        with measurement.phase("checkpoint_save"):
            harness.delay("checkpoint_save", 0.002)
            torch.save(model.state_dict(), f"{name}.pt")
        notes_are_written()

    train_and_fail(*parts(), save=save_weights)
    optimizer, model = parts()
    model.load_state_dict(torch.load("8.pt", weights_only=True))
    loader = measure(torch.randn(7, 2, 4), optimizer, model, run="job")

    summary = train_to_the_end(loader, optimizer, model)
    assert (summary.kept_steps, summary.redone_steps) == (15, 2)


def test_the_number_that_the_loop_sees_does_not_depend_on_the_notes():
    train_and_fail(*parts(MOMENTUM))
    optimizer, model = parts(MOMENTUM)
    load(8, optimizer, model)
    loader = measure(torch.randn(3, 2, 4), optimizer, model, run="job")
    seen = []
    for batch in loader:
        step(batch, optimizer, model)
        seen.append(loader.step)
        loader.log(loss=1.0)

    measurement.shutdown()
    assert seen == [1, 2, 3]
    assert [entry.step for entry in harness.entries() if entry.values] == [9, 10, 11]


@pytest.mark.parametrize("notes", [b"", b"\xff\x00 torn\n0123 4 5\nabc 1"])
def test_a_checkpoint_of_unknown_step_wastes_nothing_and_the_report_says_so(notes):
    train_and_fail(*parts(MOMENTUM))
    (path,) = Path("runs/job").glob(".saved-steps-*")
    path.write_bytes(notes)
    optimizer, model = parts(MOMENTUM)
    load(8, optimizer, model)
    loader = measure(torch.randn(7, 2, 4), optimizer, model, run="job")

    summary = train_to_the_end(loader, optimizer, model)
    assert (summary.kept_steps, summary.redone_steps) == (17, 0)
    assert ["cannot tell which steps" in warning for warning in summary.warnings] == [True]


def test_starting_from_nothing_after_a_failure_wastes_every_step():
    train_and_fail(*parts(MOMENTUM))
    optimizer, model = parts(MOMENTUM)
    loader = measure(torch.randn(7, 2, 4), optimizer, model, run="job")

    summary = train_to_the_end(loader, optimizer, model)
    assert (summary.kept_steps, summary.redone_steps) == (7, 10)


def test_sgd_that_is_rolled_back_in_the_process_wastes_the_steps_done_again():
    optimizer, model = parts(MOMENTUM)
    for index, batch in enumerate(measure(torch.randn(9, 2, 4), optimizer, model, run="job"), 1):
        step(batch, optimizer, model)
        if index == 4:
            save("good", optimizer, model)
        if index == 7:
            load("good", optimizer, model)

    measurement.shutdown()
    assert harness.steps() == [1, 2, 3, 4, 5, 6, 7, 5, 6]
    assert harness.summary().redone_steps == 3


def test_the_dummy_update_of_an_earlier_run_of_that_name_shifts_no_number():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer, model = parts()
    loader = measure(torch.randn(3, 2, 4), optimizer, model, run="job")
    get_optimizer_state_dict(model, optimizer)
    train_to_the_end(loader, optimizer, model)
    train_and_fail(*parts())
    optimizer, model = parts()
    load(8, optimizer, model)
    loader = measure(torch.randn(7, 2, 4), optimizer, model, run="job")

    assert train_to_the_end(loader, optimizer, model).attempts[1].first_step == 9


class Container(torch.optim.Optimizer):
    """Like torchtitan's, it passes for an optimizer and leaves all state to those inside it."""

    def __init__(self, parameters, lr):
        parameters = list(parameters)
        self.optimizers = [MOMENTUM(parameters[:1], lr=lr), torch.optim.Adam(parameters[1:], lr=lr)]
        super().__init__(parameters, {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, states):
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def test_a_container_of_optimizers_is_numbered_by_the_one_that_counts():
    train_and_fail(*parts(Container))
    for path in Path("runs/job").glob(".saved-steps-*"):
        path.unlink()
    optimizer, model = parts(Container)
    loader = measure(torch.randn(7, 2, 4), optimizer, model, run="job")
    load(8, optimizer, model)

    summary = train_to_the_end(loader, optimizer, model)
    assert (summary.kept_steps, summary.redone_steps, summary.warnings) == (15, 2, ())


@pytest.mark.parametrize("name", ["base_optimizer", "_base_optimizer"])
def test_a_wrapper_that_takes_no_hooks_has_the_steps_of_the_optimizer_inside(name):
    optimizer, model = parts()
    wrapper = object.__new__(torch.optim.Optimizer)
    setattr(wrapper, name, optimizer)
    loader = measure(torch.randn(3, 2, 4), wrapper, model, run="job")

    assert train_to_the_end(loader, optimizer, model).kept_steps == 3


@pytest.mark.parametrize("loads_the_best", [False, True])
def test_a_second_stage_with_a_new_optimizer_wastes_none_of_the_first(loads_the_best):
    model = torch.nn.Linear(4, 1)
    for _ in range(2):
        optimizer = torch.optim.Adam(model.parameters())
        for index, batch in enumerate(measure(torch.randn(5, 2, 4), optimizer, model, run="job")):
            step(batch, optimizer, model)
            if index == 2:
                save("best", optimizer, model)
        if loads_the_best:
            model.load_state_dict(torch.load("best.pt", weights_only=True)["model"])

    measurement.shutdown()
    summary = harness.summary()
    assert (summary.kept_steps, summary.redone_steps, summary.warnings) == (10, 0, ())


def spend_seven_seconds():
    CLOCKS[-1].spend("load", 7)


class SlowToLoad:
    def __reduce__(self):
        return spend_seven_seconds, ()


@pytest.mark.parametrize("is_initialized", [False, True])
def test_a_checkpoint_that_is_loaded_before_measure_is_a_restore(monkeypatch, is_initialized):
    optimizer, model = parts()
    torch.save({"model": model.state_dict(), "slow": SlowToLoad()}, "checkpoint.pt")
    torch.save({"rows": torch.ones(3), "slow": SlowToLoad()}, "data.pt")
    # Importing the hook does this, once for each process.
    pytorch._early_loads.take()
    monkeypatch.setattr(pytorch, "_early_loads", EarlyLoads())
    functions = (torch.load, torch.serialization._load)
    pytorch._early_loads.watch()
    with fake_time() as clock:
        CLOCKS.append(clock)
        if is_initialized:
            measurement.initialize(run="job").__enter__()
        torch.load("data.pt", weights_only=False)
        torch.load("checkpoint.pt", weights_only=False)
        clock.spend("other", 100)
        loader = measure(torch.randn(2, 2, 4), optimizer, model, run="job")
        summary = train_to_the_end(loader, optimizer, model)

    assert summary.seconds["checkpoint_restore"] == 7
    assert summary.seconds["other"] == (107 if is_initialized else 0)
    assert (torch.load, torch.serialization._load) == functions


@pytest.mark.slow
def test_the_manual_s_recipe_for_fsdp_is_right_across_a_kill():
    script = Path(__file__).parent / "jobs/fsdp_recipe_job.py"
    harness.run(script, ranks=2, env={"DIE_AT": "7"}, status=1)
    harness.run(script, "checkpoints/4", ranks=2)

    summary = harness.summary("llama-7b")
    for rank in (0, 1):
        assert harness.steps(rank, "llama-7b") == [*range(1, 8), *range(5, 11)]
    assert (summary.kept_steps, summary.redone_steps, summary.warnings) == (10, 3, ())
    assert summary.phase_counts["checkpoint_save"] == 2
    assert summary.incidents[0].restore_seconds > 0
    # Importing PyTorch takes far longer than this, and is start-up and not downtime.
    assert summary.attempts[1].launch_seconds > 0.1
