"""The hooks on a real GPU. No test run collects this file; name it:

python -m pytest -s tests/trainer_hooks/check_cuda.py
"""

import statistics
import time
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from recorders import measurement
from tests.trainer_hooks import checks, harness
from tests.trainer_hooks.jobs import tiny_torch
from trainer_hooks.pytorch import measure

STEPS = 40


def device_seconds(function, repeats=10):
    for _ in range(3):
        function()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def parts(width=4096, rows=4096, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(6)]).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, **options)
    return model, optimizer, torch.randn(rows, width, device="cuda")


def step(model, optimizer, x):
    loss = model(x).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def finished():
    measurement.shutdown()
    return harness.summary()


@contextmanager
def sync_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def _no_hook_fails(caplog):
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.name == "recorders"]


def expect_only(caplog, text):
    """Takes the library's log lines so far, each of which must hold that text."""
    assert all(text in r.getMessage() for r in caplog.records if r.name == "recorders")
    caplog.clear()


@pytest.mark.parametrize("reads_loss", [False, True])
@pytest.mark.parametrize("loading", [0.02, 0.1])
def test_steps_sections_and_data_wait_match_the_device(reads_loss, loading):
    model, optimizer, x = parts()
    whole = device_seconds(lambda: step(model, optimizer, x))
    forward = device_seconds(lambda: model(x))
    backward = device_seconds(lambda: model(x).mean().backward()) - forward
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    waits = []

    def batches():
        for _ in range(STEPS):
            began = time.perf_counter()
            time.sleep(loading)
            waits.append(time.perf_counter() - began)
            yield x

    with measure(batches(), optimizer, model, run="job") as loader:
        start = time.perf_counter()
        for batch in loader:
            loss = step(model, optimizer, batch)
            if reads_loss:
                loss.item()
        torch.cuda.synchronize()
        # After `item` the device is idle for the whole wait. Otherwise, for what its work leaves.
        idle = sum(waits) if reads_loss else time.perf_counter() - start - STEPS * whole

    summary = harness.summary()
    seen = {
        "step": (summary.seconds["productive"] + summary.seconds["program_startup"], STEPS * whole),
        "forward": (summary.section_seconds["forward"], STEPS * forward),
        "backward": (summary.section_seconds["backward"], STEPS * backward),
        "data_loading": (summary.seconds["data_loading"], idle),
    }
    print({name: f"{got:.3f} of {truth:.3f}" for name, (got, truth) in seen.items()})
    for got, truth in seen.values():
        assert got == pytest.approx(truth, rel=0.05, abs=0.03)


@pytest.mark.parametrize("has_generic_events", [True, False])
def test_work_that_is_queued_before_a_phase_belongs_to_the_steps(monkeypatch, has_generic_events):
    """Without generic events, the hook takes the path that it takes on PyTorch 2.4 and 2.5."""
    if not has_generic_events:
        old_torch = SimpleNamespace(cuda=torch.cuda)
        monkeypatch.setattr("trainer_hooks._torch.devices.torch", old_torch)
    model, optimizer, x = parts()
    whole = device_seconds(lambda: step(model, optimizer, x))
    with measure([x] * 5, optimizer, model, first_step=1, run="job") as loader:
        for _ in range(4):
            for batch in loader:
                step(model, optimizer, batch)
            with measurement.phase("checkpoint_save"):
                torch.cuda.synchronize()
                time.sleep(0.1)

    summary = harness.summary()
    print(summary.seconds["checkpoint_save"], summary.step_time, whole)
    assert summary.seconds["checkpoint_save"] == pytest.approx(0.4, rel=0.05)
    assert summary.step_time.p50 == pytest.approx(whole, rel=0.05)
    assert not summary.warnings


def test_a_loader_that_hangs_behind_a_busy_device_is_named(caplog):
    model, optimizer, x = parts()

    def batches():
        yield from [x] * 10
        time.sleep(5)

    keys = {"run": "job", "stall_after_seconds": 2}
    with measure(batches(), optimizer, model, **keys) as loader:
        for batch in loader:
            step(model, optimizer, batch)

    stalls = [entry for entry in harness.entries() if entry.event.name == "STALL"]
    assert [stall.details["phase"] for stall in stalls] == ["data_loading"]
    expect_only(caplog, "has stalled")


def test_fsdp2_on_nccl_has_all_sections(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    model, _, x = parts()
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    whole = device_seconds(lambda: step(model, optimizer, x))
    with measure([x] * STEPS, optimizer, model, first_step=1, run="job") as loader:
        for batch in loader:
            step(model, optimizer, batch)
    torch.distributed.destroy_process_group()

    summary = harness.summary()
    sections = summary.section_seconds
    print(sections, summary.step_time.p50, whole)
    assert summary.step_time.p50 == pytest.approx(whole, rel=0.05)
    assert sections["sync"] < 0.1 * (sections["forward"] + sections["backward"])


@pytest.mark.parametrize("reads_loss", [False, True])
def test_the_hook_s_cost_on_short_steps_is_printed(reads_loss):
    loops = {}
    for is_hooked in (False, True):
        model, optimizer, x = parts(2048, 3072)
        batches = [x] * 68
        loader = measure(batches, optimizer, model, run="job") if is_hooked else batches
        loops[is_hooked] = (model, optimizer, loader, [])
    for _ in range(8):
        for model, optimizer, loader, seconds in loops.values():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for batch in loader:
                loss = step(model, optimizer, batch)
                if reads_loss:
                    loss.item()
            torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / 68)

    plain, hooked = (statistics.median(loop[3][2:]) for loop in loops.values())
    print(f"a step of {plain * 1e3:.2f} ms takes {hooked / plain - 1:+.2%}")
    assert hooked < 1.03 * plain


def test_nothing_synchronises_and_the_weights_are_identical(caplog):
    plain, optimizer, x = parts()
    for _ in range(STEPS):
        step(plain, optimizer, x)
    model, optimizer, x = parts()
    loader = measure([x] * STEPS, optimizer, model, run="job")
    host = []
    torch.cuda.synchronize()
    for batch in loader:
        with sync_mode("error"):
            start = time.perf_counter()
            loss = step(model, optimizer, batch)
            loader.log(loss=loss)
            host.append(time.perf_counter() - start)
        time.sleep(0.03)

    assert finished().values["loss"] == loss.item()
    # The mode holds for every thread, so it may refuse a read on the library's own.
    expect_only(caplog, "were dropped")
    assert tiny_torch.same_weights(plain, model)
    assert statistics.median(host) < 0.2 * device_seconds(lambda: step(model, optimizer, x))


def test_the_host_is_not_held_up_behind_a_busy_device():
    model, optimizer, x = parts(64, 64)
    loader = measure([x] * 3, optimizer, model, run="job")
    for batch in loader:
        loader.log(loss=step(model, optimizer, batch))
    torch.cuda._sleep(10**10)  # Some five seconds, in which the drain meets these losses.
    start = time.perf_counter()
    for _ in range(3):
        for batch in loader:
            loader.log(loss=step(model, optimizer, batch))
        time.sleep(1)
    host = time.perf_counter() - start - 3

    assert not torch.cuda.current_stream().query()
    print(f"nine steps took the host {host:.4f} s")
    assert host < 0.2


def test_ddp_on_nccl_has_a_sync_section(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    model, optimizer, x = parts()
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0], bucket_cap_mb=1024)
    other, cycles = torch.cuda.Stream(), 10**8

    def slow_all_reduce(state, bucket):
        """Stands in for a late peer: the last bucket is ready some 50 ms after the gradients."""
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(cycles * bucket.is_last())
            work = torch.distributed.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, slow_all_reduce)
    wait = device_seconds(lambda: torch.cuda._sleep(cycles))
    for _ in range(3):
        step(model, optimizer, x)
    with measure([x] * STEPS, optimizer, model, run="job") as loader:
        for batch in loader:
            step(model, optimizer, batch)
        torch.cuda.synchronize()
    torch.distributed.destroy_process_group()

    sections = harness.summary().section_seconds
    print(sections, f"injected {STEPS * wait:.3f}")
    assert sections["sync"] == pytest.approx(STEPS * wait, rel=0.1)


def test_a_logged_loss_does_not_disturb_a_later_capture():
    model, optimizer, x = parts(64, 64)
    loader = measure([x] * 3, optimizer, model, run="job")
    for batch in loader:
        loss = step(model, optimizer, batch).detach()
        loader.log(loss=loss)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
        time.sleep(3)  # The drain runs meanwhile.
    graph.replay()

    assert torch.equal(y, x * 2)
    assert finished().values["loss"] == loss.item()


def test_capturing_a_cuda_graph_is_not_disturbed():
    model, optimizer, x = parts(64, 64, capturable=True)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for index, batch in enumerate(measure([x] * 4, optimizer, model, run="job")):
            if index < 3:
                step(model, optimizer, batch)
            else:
                with torch.cuda.graph(graph):
                    step(model, optimizer, batch)
    graph.replay()
    torch.cuda.synchronize()

    assert finished().last_step == 4


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_s_compilation_is_start_up(mode):
    torch.compiler.reset()
    model, optimizer, x = parts(1024, 1024)
    model = torch.compile(model, mode=mode, fullgraph=True)
    loader = measure([x] * 1000, optimizer, model, run="job")
    for batch in loader:
        loader.log(loss=step(model, optimizer, batch))

    summary = finished()
    print(summary.seconds, summary.section_seconds, summary.phase_counts)
    assert summary.phase_counts["compilation"] >= 1
    assert summary.section_seconds["backward"] > 0


def syncs(train):
    with warnings.catch_warnings(record=True) as caught, sync_mode("warn"):
        warnings.simplefilter("always")
        train()
    return sum("synchronizing" in str(w.message) and "recorders" not in w.filename for w in caught)


def test_hugging_face_synchronises_as_often_as_without():
    from tests.trainer_hooks.jobs.transformers_job import trainer
    from trainer_hooks.transformers import MeasurementCallback

    options = {"use_cpu": False, "logging_steps": 2, "eval_strategy": "steps", "save_steps": 3}
    plain = trainer([], save_strategy="steps", **options)
    plain_syncs = syncs(plain.train)
    hooked = trainer([MeasurementCallback(run="job")], save_strategy="steps", **options)

    assert syncs(hooked.train) == plain_syncs > 0
    assert tiny_torch.same_weights(plain.model, hooked.model)
    checks.recorded_once(6)


def test_lightning_synchronises_as_often_as_without():
    from tests.trainer_hooks.jobs.lightning_job import Module, loader, trainer
    from trainer_hooks.lightning import MeasurementCallback

    def fit(callbacks):
        module, job = Module(), trainer(callbacks, accelerator="cuda", log_every_n_steps=2)
        return module, syncs(lambda: job.fit(module, loader(3), loader(2)))

    (plain, plain_syncs), (hooked, hooked_syncs) = fit([]), fit([MeasurementCallback(run="job")])

    assert hooked_syncs == plain_syncs > 0
    assert tiny_torch.same_weights(plain, hooked)
    assert set(harness.summary().values) == {"loss", "val_loss"}
    checks.recorded_once(6)


def test_jax_steps_are_timed_by_the_device(tmp_path):
    (tmp_path / "job.py").write_text("""
import time, jax, jax.numpy as jnp
from tests.trainer_hooks import harness
from trainer_hooks.jax import MeasurementHook

@jax.jit
def update(x):
    for _ in range(16):
        x = jnp.tanh(x @ x)
    return x, x.mean()

assert jax.default_backend() == "gpu"
x = jax.block_until_ready(update(jnp.ones((8192, 8192))))[0]
with harness.timed("productive"):
    for _ in range(40):
        x, loss = update(x)
    x.block_until_ready()
with MeasurementHook() as hook:
    step = hook.step(update, first_step=1)
    for _ in hook.data(range(40)):
        x, loss = step(x)
        hook.log(loss=loss)
""")
    harness.run("job.py", env={"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})

    summary = harness.summary()
    print(summary.seconds, summary.step_time, harness.spent())
    harness.assert_close(summary.seconds, "productive")
    assert summary.step_time.p50 == pytest.approx(harness.spent()["productive"] / 40, rel=0.1)
