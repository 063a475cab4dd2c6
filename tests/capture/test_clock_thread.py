"""How often the clock thread wakes, and what it takes for frozen time, on a fake clock."""

from types import SimpleNamespace

from recorders.capture import clock_thread

SECOND = 10**9


def run(monkeypatch, *, steps_until, freezes=(), limit_seconds=60):
    """Runs the thread for 100 s. A freeze is a start and an end in seconds. Returns its waits."""
    now = SimpleNamespace(seconds=0.0)
    fake_time = SimpleNamespace(monotonic_ns=lambda: round(now.seconds * SECOND))
    monkeypatch.setattr(clock_thread, "time", fake_time)
    monkeypatch.setattr(clock_thread, "_sleep_count", lambda: 0)
    clock = clock_thread.ClockThread(1.0, limit_seconds, lambda: None)
    waits = []

    def wait(seconds):
        waits.append(seconds)
        now.seconds += seconds
        for start, end in freezes:
            if start <= now.seconds < end:
                now.seconds = end
        clock.progress_mono_ns = round(min(now.seconds, steps_until) * SECOND)
        return now.seconds >= 100

    clock._stop_request = SimpleNamespace(wait=wait)
    clock.run()
    return waits, clock.frozen_ns(0, 100 * SECOND) / SECOND


def test_it_wakes_seldom_while_steps_go_on_and_often_once_they_stop(monkeypatch):
    waits, frozen_seconds = run(monkeypatch, steps_until=50)
    assert set(waits[1:10]) == {5} and set(waits[12:]) == {0.5}
    assert frozen_seconds == 0


def test_a_short_stall_limit_keeps_it_waking_often(monkeypatch):
    waits, _ = run(monkeypatch, steps_until=100, limit_seconds=4)
    assert set(waits) == {0.5}


def test_only_the_first_of_many_freezes_in_one_step_can_be_missed_by_seconds(monkeypatch):
    freezes = [(start, start + 9) for start in range(11, 90, 10)]
    _, frozen_seconds = run(monkeypatch, steps_until=11, freezes=freezes)
    assert 0 <= 9 * len(freezes) - frozen_seconds <= 5 + 0.5 * (len(freezes) - 1)
