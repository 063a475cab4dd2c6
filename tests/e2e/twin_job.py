"""Runs one small PyTorch job twice, with and without recording, for each mix that it is sent.

It reads a mix as a line of JSON, and answers with a line that says how each twin ended. Everything
is imported once, and each job is a fork that leaves through the interpreter's ordinary exit.
"""

import atexit
import contextlib
import ctypes
import gc
import hashlib
import importlib
import json
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import torch

from recorders import Recorder, measurement, register_recorder
from trainer_hooks import pytorch

STEPS = 24
STEP_SECONDS = 0.02
#: A job that takes longer has hung.
TIMEOUT_SECONDS = 60
#: What a loader may count on having of Docker's 64 MiB: nine tenths, less its own small batches.
LOADER_BYTES = 57 << 20
#: Imported once, to spare each job the seconds. The tests of each backend import them late.
SDKS = (
    "gcsfs.core",
    "s3fs",
    "google.cloud.monitoring_v3",
    "mlflow",
    "opentelemetry.exporter.otlp.proto.common.metrics_encoder",
    "opentelemetry.exporter.otlp.proto.common.trace_encoder",
    "opentelemetry.sdk.metrics",
    "opentelemetry.sdk.trace",
    "prometheus_client",
)
_CAP_SYS_ADMIN = 21
_CAP_SYS_RESOURCE = 24
_CAPABILITY_VERSION = 0x20080522
_UNUSED_USER = 54321
_DESCRIPTOR_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


@register_recorder("raising")
class Raising(Recorder):
    def export(self, update):
        raise RuntimeError("the backend is down")


@register_recorder("blocking")
class Blocking(Recorder):
    def export(self, update):
        threading.Event().wait()


def build(seed, workers):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.utils.data.TensorDataset(torch.randn(4 * STEPS, 8), torch.randn(4 * STEPS, 1))
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=workers)
    return model, optimizer, loader


def train_step(model, optimizer, inputs, targets):
    noisy = inputs * random.uniform(0.9, 1.1) + numpy.random.normal(scale=0.1)
    loss = torch.nn.functional.mse_loss(model(noisy), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def fingerprint(model):
    def digest(value):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    _, key, *rest = numpy.random.get_state()
    return {
        "weights": digest([weight.tolist() for weight in model.parameters()]),
        "random": digest(random.getstate()),
        "numpy": digest([key.tolist(), rest]),
        "torch": digest(torch.get_rng_state().tolist()),
    }


def obey_thread_limit():
    """Makes RLIMIT_NPROC bind root too, which keeps its access to files."""
    if os.getuid() == 0:
        os.setresuid(_UNUSED_USER, 0, 0)
        libc = ctypes.CDLL(None)
        header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
        sets = (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << _CAP_SYS_ADMIN | 1 << _CAP_SYS_RESOURCE)
        assert libc.capset(header, sets) == 0


def limit_threads():
    resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
    with contextlib.suppress(RuntimeError):
        threading.Thread().start()
        raise AssertionError("the thread limit does not bind")


def limit_descriptors(spare):
    lowest_free = os.dup(0)
    os.close(lowest_free)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    limit = highest + spare if spare else lowest_free
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, _DESCRIPTOR_LIMITS[1]))


def fill_stderr():
    """Makes standard error a full pipe that nobody reads."""
    _, pipe = os.pipe()
    os.set_blocking(pipe, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    os.set_blocking(pipe, True)
    os.dup2(pipe, 2)


def start_other_ranks(keys):
    """Starts seven more ranks at once. They are killed with this one, and leave their rings."""
    ready, say_ready = os.pipe()
    parent_gone, alive = os.pipe()
    for rank in range(1, 8):
        if os.fork() == 0:
            try:
                os.close(alive)
                measurement.initialize(run=keys["run"], rank=rank, world_size=8)
                os.write(say_ready, b".")
                os.read(parent_gone, 1)
            finally:
                os._exit(0)
    os.close(say_ready)
    for _ in range(7):
        assert os.read(ready, 1)


def use_shared_memory():
    """Takes what a loader of large batches would. Raises OSError if it is not there."""
    path = f"/dev/shm/batch-{os.getpid()}"
    with open(path, "wb") as file:
        os.unlink(path)
        os.posix_fallocate(file.fileno(), 0, LOADER_BYTES)


def count_steps_seen():
    """Asks for a summary, which at a descriptor limit must not raise but may be out of date."""
    measurement.current().summary()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, _DESCRIPTOR_LIMITS)
    steps = measurement.current().summary().last_step
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return steps


def run_job(mix, keys, note):
    """Trains, and passes `note` what the twins must agree on. With no `keys`, nothing records."""
    if mix["full_pipe"]:
        fill_stderr()
    if mix["thread_limit_at"] is not None:
        obey_thread_limit()
    if mix["ending"] == "handled_sigterm":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    if keys and mix["small_tmpfs"]:
        start_other_ranks(keys)
    model, optimizer, loader = build(mix["seed"], mix["workers"])
    # PyTorch's own exit handlers, which run after ours, fail without descriptors.
    atexit.register(resource.setrlimit, resource.RLIMIT_NOFILE, _DESCRIPTOR_LIMITS)
    # Registered early, so that it runs after our last upload and export.
    atexit.register(lambda: note(at_exit=fingerprint(model)))
    if keys:
        loader = pytorch.measure(loader, optimizer, model, **keys)
    for step, (inputs, targets) in enumerate(loader):
        if step == mix["thread_limit_at"]:
            limit_threads()
        if step == mix["descriptor_limit_at"]:
            limit_descriptors(mix["spare_descriptors"])
        loss = train_step(model, optimizer, inputs, targets)
        if keys:
            loader.log(loss=loss)
        time.sleep(STEP_SECONDS)
    if mix["small_tmpfs"]:
        use_shared_memory()
    if mix["spare_descriptors"]:
        torch.save(model.state_dict(), f"checkpoint-{os.getpid()}.pt")
    if keys:
        note(steps_seen=count_steps_seen())
    note(trained=fingerprint(model))
    end_job(mix["ending"], note)


def end_job(ending, note):
    # The interpreter drops handlers as it exits, and a late signal would kill either twin.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if ending == "exception":
        raise ValueError("bad batch")
    if ending == "exit":
        sys.exit(3)
    if ending in ("sigterm", "handled_sigterm"):
        # The loader's own threads would take the signal.
        while any(thread.name == "QueueFeederThread" for thread in threading.enumerate()):
            time.sleep(0.01)
        time.sleep(0.02)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        note(saved_before_sigterm=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        time.sleep(TIMEOUT_SECONDS)


def fork_job(mix, name, keys):
    """Returns the job's pid. The job itself never returns from here."""
    pid = os.fork()
    if pid:
        return pid
    os.chdir(mix["directory"])
    os.environ.update(mix["environment"])
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    log = os.open(f"{name}.log", flags)
    os.dup2(log, 1)
    os.dup2(log, 2)
    notes = os.open(f"{name}.jsonl", flags)
    run_job(mix, keys, lambda **facts: os.write(notes, json.dumps(facts).encode() + b"\n"))
    sys.exit(0)


def disturb(mix, pids):
    """Signals and suspends the jobs until they end, and returns their exit statuses by name."""
    chance = random.Random(mix["seed"])
    pauses = list(mix["suspensions"])
    statuses = {}
    deadline = time.monotonic() + TIMEOUT_SECONDS + sum(pauses)
    while running := {name: pid for name, pid in pids.items() if name not in statuses}:
        time.sleep(chance.uniform(0.005, 0.06))
        if mix["signals"]:
            send(running, signal.SIGUSR1)
        if pauses and chance.random() < 0.5:
            send(running, signal.SIGSTOP)
            time.sleep(pauses.pop())
            send(running, signal.SIGCONT)
        for name, pid in running.items():
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                statuses[name] = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                statuses[name] = "hung"
    return statuses


def send(pids, number):
    for pid in pids.values():
        os.kill(pid, number)


def run_twins(mix):
    twins = {"plain": None, "recorded": mix["keys"]}
    # Each twin may need nearly all of a small tmpfs, so then they take turns.
    rounds = [["plain"], ["recorded"]] if mix["small_tmpfs"] else [list(twins)]
    results = {}
    for names in rounds:
        pids = {name: fork_job(mix, name, twins[name]) for name in names}
        for name, status in disturb(mix, pids).items():
            results[name] = {"status": status}
            for line in Path(mix["directory"], f"{name}.jsonl").read_text().splitlines():
                results[name].update(json.loads(line))
    return results


def main():
    for name in SDKS:
        importlib.import_module(name)
    # What PyTorch imports at first use cannot be imported at a descriptor limit.
    model, optimizer, loader = build(0, workers=0)
    train_step(model, optimizer, *next(iter(loader)))
    torch.save(model.state_dict(), os.devnull)
    assert threading.active_count() == 1, threading.enumerate()
    signal.signal(signal.SIGUSR1, lambda *_: None)
    # Spares each job from collecting, and so copying, all these modules.
    gc.freeze()
    for line in iter(sys.stdin.readline, ""):
        print(json.dumps(run_twins(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
