import copy
import io
import pickle
import time
from pathlib import Path

import pytest

from recorders import ConfigError, measurement
from tests.trainer_hooks import checks, harness
from trainer_hooks.pytorch import measure

torch = pytest.importorskip("torch")
from tests.trainer_hooks.jobs import tiny_torch  # noqa: E402

JOB = Path(__file__).parent / "jobs" / "pytorch_job.py"


def parts(size=4, kind=torch.optim.Adam, before_forward=None, **options):
    model = tiny_torch.Net(before_forward)
    loader = torch.utils.data.DataLoader(tiny_torch.Data(size), shuffle=True)
    return loader, kind(model.parameters(), lr=0.01, **options), model


def step(batch, optimizer, model):
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def epoch(loader, optimizer, model):
    for batch in loader:
        step(batch, optimizer, model)


def finished():
    measurement.shutdown()
    return harness.summary()


@pytest.mark.slow
def test_a_killed_and_resumed_job_has_the_injected_breakdown():
    checks.killed_and_resumed(JOB)


@pytest.mark.slow
def test_forked_and_spawned_workers_record_nothing():
    harness.run(JOB, "workers")

    checks.recorded_once(8)


@pytest.mark.slow
def test_two_ranks_show_the_straggler_with_no_manual_section():
    harness.run(JOB, "ranks", ranks=2)

    for rank in (0, 1):
        checks.recorded_once(40, rank, "forward")
        checks.recorded_once(4, rank, "compiled")
        assert set(checks.sections(rank, "compiled")) == {"forward", "backward", "sync"}
    checks.waited_in_sync(0, 8, "forward")
    assert checks.straggler("forward") == (1, "forward")
    # Here the wait is in DDP's broadcast of buffers, before the forward pass.
    checks.waited_in_sync(1, 8, "loader")
    assert checks.straggler("loader") == (0, "data_loading")


@pytest.mark.slow
def test_a_slow_rank_is_named_under_fsdp():
    harness.run(JOB, "sharded", ranks=2)

    for run in ("fsdp2", "fsdp1"):
        checks.recorded_once(30, 0, run)
        checks.waited_in_sync(0, 30 * 0.15, run)
        assert checks.straggler(run) == (1, "forward")


@pytest.mark.slow
def test_a_killed_loader_worker_fails_the_job():
    harness.run(JOB, "killed_worker", status=1)

    assert checks.outcomes() == ["failed"]
    assert [finding.kind for finding in harness.summary().findings] == ["crash"]


def test_the_weights_are_identical_and_no_tensor_is_read():
    results = []
    for hooked in (False, True):
        loader, optimizer, model = parts(8)
        loader = measure(loader, optimizer, model, run="job") if hooked else loader
        with tiny_torch.HostReads() as reads:
            for batch in loader:
                loss = step(batch, optimizer, model)
                if hooked:
                    loader.log(loss=loss)
        results.append((model, reads.count))

    (plain, plain_reads), (hooked, hooked_reads) = results
    assert tiny_torch.same_weights(plain, hooked)
    assert hooked_reads == plain_reads
    assert finished().values == {"loss": loss.item()}


@pytest.mark.slow
def test_sections_cover_forward_and_backward():
    loader, optimizer, model = parts(before_forward=lambda: harness.delay("forward", 0.2))
    model.layers[0].weight.register_hook(lambda _: harness.delay("backward", 0.3))
    epoch(parts()[0], *parts()[1:])  # PyTorch's first use is slow.
    epoch(measure(loader, optimizer, model, run="job"), optimizer, model)

    seconds = finished().section_seconds
    assert set(seconds) == {"forward", "backward"}
    harness.assert_close(seconds, "forward", "backward")


def test_measuring_anew_each_epoch_records_each_step_once():
    loader, optimizer, model = parts()
    for _ in range(3):
        epoch(measure(loader, optimizer, model, run="job"), optimizer, model)

    finished()
    checks.recorded_once(12)
    assert checks.counts()["START_SECTION"] == 24


@pytest.mark.slow
@pytest.mark.parametrize(("step_ms", "timed"), [(10, 101 + 6), (60, 200)])
def test_short_steps_are_sampled_after_the_first_hundred(monkeypatch, step_ms, timed):
    loader, optimizer, model = parts(200)
    loader = measure(loader, optimizer, model, run="job")
    monkeypatch.setattr(
        "trainer_hooks._torch.sections.monotonic_ns", lambda: loader.step * step_ms * 10**6
    )
    epoch(loader, optimizer, model)

    finished()
    checks.recorded_once(200)
    assert checks.counts()["START_SECTION"] == 2 * timed


def test_several_steps_on_one_batch_are_each_counted():
    loader, optimizer, model = parts(2)
    for batch in measure(loader, optimizer, model, run="job"):
        for _ in range(80):
            step(batch, optimizer, model)

    finished()
    checks.recorded_once(160)


def test_a_rollback_in_the_process_wastes_the_steps_done_again():
    loader, optimizer, model = parts()
    loader = measure(loader, optimizer, model, run="job")
    epoch(loader, optimizer, model)
    saved = copy.deepcopy(optimizer.state_dict())
    epoch(loader, optimizer, model)
    optimizer.load_state_dict(saved)
    epoch(loader, optimizer, model)

    summary = finished()
    assert (summary.kept_steps, summary.redone_steps) == (8, 4)
    assert set(saved) == {"state", "param_groups"}


@pytest.mark.parametrize(("first_step", "numbers"), [(None, [1, 2]), (3, [3, 4])])
def test_sgd_needs_first_step_after_a_resume_and_says_so(caplog, first_step, numbers):
    loader, optimizer, model = parts(2, torch.optim.SGD, momentum=0.9)
    epoch(loader, optimizer, model)
    epoch(measure(loader, optimizer, model, first_step=first_step, run="job"), optimizer, model)

    finished()
    assert harness.steps() == numbers
    assert ("Pass first_step=" in caplog.text) == (first_step is None)


@pytest.mark.slow
def test_time_after_a_break_or_between_steps_is_not_productive():
    loader, optimizer, model = parts()
    for index, batch in enumerate(measure(loader, optimizer, model, run="job")):
        if index == 2:
            break
        step(batch, optimizer, model)
        harness.delay("other", 0.2)
    harness.delay("other", 0.5)

    assert finished().seconds["other"] >= harness.spent()["other"]


def test_an_exception_arrives_unchanged_and_the_step_is_not_kept():
    loader, optimizer, model = parts()
    error = RuntimeError("boom")

    def fail():
        if measured.step == 3:
            raise error

    model.before_forward = fail
    with (
        pytest.raises(RuntimeError) as raised,
        measure(loader, optimizer, model, run="job") as measured,
    ):
        epoch(measured, optimizer, model)

    assert raised.value is error
    assert checks.outcomes() == ["failed"]
    assert (checks.counts()["END_JOB"], harness.summary().kept_steps) == (1, 2)


def test_everything_can_be_copied_and_a_copy_of_the_model_records_nothing():
    loader, optimizer, model = parts(2)
    loader = measure(loader, optimizer, model, run="job")
    for batch in loader:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(**batch)["loss"].backward()
        assert len(pickle.loads(pickle.dumps(loader))) == len(copy.deepcopy(loader)) == 2
        step(batch, optimizer, model)

    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"trainer_hooks" not in saved.getvalue().replace(b"tests.trainer_hooks", b"")
    finished()
    assert checks.counts()["START_SECTION"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("hooked", ["compiled", "inner"])
def test_compilation_is_start_up_and_the_hook_breaks_no_graph(hooked):
    torch.compiler.reset()
    loader, optimizer, model = parts(6)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        time.sleep(0.5)
        return graph.forward

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    loader = measure(loader, optimizer, compiled if hooked == "compiled" else model, run="job")
    for _ in range(25):
        epoch(loader, optimizer, compiled)

    summary = finished()
    assert len(graphs) == 1 <= summary.phase_counts["compilation"]
    assert summary.seconds["program_startup"] > 0.5
    assert bool(summary.section_seconds) == (hooked == "compiled")
    checks.recorded_once(150)


@pytest.mark.slow
def test_a_compiled_optimizer_still_ends_steps():
    torch.compiler.reset()
    loader, optimizer, model = parts(kind=torch.optim.SGD)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for batch in measure(loader, optimizer, model, run="job"):
        model(**batch)["loss"].backward()
        update()

    finished()
    checks.recorded_once(4)


def test_a_scripted_model_has_steps_and_a_trained_one_can_be_scripted(caplog):
    plain = torch.nn.Linear(4, 1)
    for model in (torch.jit.script(plain), plain):
        optimizer = torch.optim.Adam(model.parameters())
        for batch in measure(torch.ones(2, 4), optimizer, model, run="job"):
            model(batch).sum().backward()
            optimizer.step()

    assert torch.jit.script(plain)(batch) == plain(batch)
    assert finished().kept_steps == 4
    assert "failed" not in caplog.text


def test_accelerate_s_accumulation_gives_optimizer_steps():
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=2)
    loader, optimizer, model = accelerator.prepare(*parts(8))
    for batch in measure(loader, optimizer, model, run="job"):
        with accelerator.accumulate(model):
            step(batch, optimizer, model)

    finished()
    checks.recorded_once(4)


def test_arguments_in_the_wrong_order_are_refused():
    loader, optimizer, model = parts()
    with pytest.raises(ConfigError, match=r"got Net as its optimizer.*measure\(loader, optimizer"):
        measure(loader, model, optimizer)
    assert measurement.current() is None
