"""A failure or a death inside `measurement.call` names the actor and the endpoint."""

import asyncio
import signal
import sys
import threading

import pytest

import recorders
from recorders import Event, measurement
from tests.support import python


def finding():
    (found,) = recorders.summarize("runs/r").findings
    return found


def test_an_exception_passes_unchanged_and_is_named_in_the_log_a_note_and_the_finding(caplog):
    error = KeyError("shard 7")
    with (
        pytest.raises(KeyError) as raised,
        measurement.initialize(run="r"),
        measurement.call(actor="controller", endpoint="train"),
        measurement.phase("checkpoint_restore"),
        measurement.call(actor="store", endpoint="get"),
    ):
        raise error
    assert raised.value is error and error.args == ("shard 7",)
    assert error.__notes__ == [
        "Raised in actor store, endpoint get.",
        "Called from actor controller, endpoint train.",
    ]
    assert caplog.messages == ["Failure in actor store, endpoint get: KeyError: 'shard 7'"]
    found = finding()
    assert (found.actor, found.endpoint, found.phase) == ("store", "get", "checkpoint_restore")
    assert (found.details["type"], found.details["message"]) == ("KeyError", "'shard 7'")
    assert __file__ in found.details["place"] and "raise error" in found.details["traceback"]


async def serve(endpoint, fails):
    @measurement.call(actor="server", endpoint=endpoint)
    async def work():
        await asyncio.sleep(0.01 if fails else 0.2)
        if fails:
            raise ValueError(endpoint)

    await work()


async def gathered():
    await asyncio.gather(serve("a", False), serve("b", True), serve("c", False))


async def grouped():
    async with asyncio.TaskGroup() as group:
        for endpoint in "abc":
            group.create_task(serve(endpoint, endpoint == "b"))


@pytest.mark.parametrize("main", [gathered, *([grouped] if sys.version_info >= (3, 11) else [])])
def test_among_concurrent_async_calls_the_one_that_failed_is_named(main):
    with pytest.raises(Exception, match=r"b|TaskGroup"), measurement.initialize(run="r"):
        asyncio.run(main())
    assert (finding().actor, finding().endpoint) == ("server", "b")


def test_calls_on_threads_keep_their_own_names():
    notes, together = {}, threading.Barrier(8)

    def work(name):
        try:
            with measurement.call(actor="pool", endpoint=name):
                together.wait()
                raise ValueError(name)
        except ValueError as error:
            notes[name] = error.__notes__

    with measurement.initialize(run="r"):
        threads = [threading.Thread(target=work, args=(f"e{n}",)) for n in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert notes == {f"e{n}": [f"Raised in actor pool, endpoint e{n}."] for n in range(8)}
    failures = [e.details for _, e in recorders.read_entries("runs/r") if e.event is Event.FAILURE]
    assert sorted((d["endpoint"], d["message"]) for d in failures) == [
        (n, n) for n in sorted(notes)
    ]


@pytest.mark.parametrize("more_steps", [0, 1])
def test_a_caught_failure_is_a_finding_only_if_no_step_followed(more_steps):
    with measurement.initialize(run="r"):
        measurement.record(Event.START_STEP, 0)
        with pytest.raises(ValueError), measurement.call(actor="a", endpoint="e"):
            raise ValueError("once")
        if more_steps:
            measurement.record(Event.START_STEP, 1)
    summary = recorders.summarize("runs/r")
    assert summary.outcome == "completed"
    assert [found.endpoint for found in summary.findings] == ([] if more_steps else ["e"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "status"),
    [
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
        ("os._exit(3)", 3),
    ],
)
def test_a_death_with_no_traceback_is_named_from_the_open_calls(death, status):
    result = python(f"""
        import asyncio, ctypes, os
        from recorders import Event, measurement

        @measurement.call(actor="server", endpoint="idle")
        async def idle():
            await asyncio.sleep(60)

        @measurement.call(actor="trainer", endpoint="update")
        async def fatal():
            with measurement.call(actor="store", endpoint="done"):
                pass
            {death}

        async def main():
            await asyncio.gather(idle(), fatal())

        measurement.initialize(run="r")
        measurement.record(Event.START_STEP, 5)
        asyncio.run(main())
    """)
    assert result.returncode == status
    found = finding()
    assert (found.kind, found.step, found.actor, found.endpoint) == (
        "crash",
        5,
        "trainer",
        "update",
    )
    assert [call["endpoint"] for call in found.details["open_calls"]] == ["idle", "update"]
    assert ("in fatal" in found.details.get("stacks", "")) == (status == -signal.SIGSEGV)


def test_escapes_in_names_stay_text_in_the_log_and_the_note(caplog):
    with (
        pytest.raises(ValueError) as raised,
        measurement.initialize(run="r"),
        measurement.call(actor="\x1b[2J", endpoint="a\nb"),
    ):
        raise ValueError("\x1b]0;title\x07")
    for text in (*caplog.messages, *raised.value.__notes__, finding().message):
        assert text.isprintable() and "\\x1b[2J" in text


@pytest.mark.slow
def test_a_training_process_finds_its_own_crash_without_numpy():
    result = python("""
        import sys
        from recorders import measurement
        running = measurement.initialize(run="r", rank=1, world_size=4)
        measurement.record_failure(ValueError("boom"))
        print(running.summary().findings[0].id, "numpy" in sys.modules)
    """)
    assert result.stdout.split() == [finding().id, "False"]
