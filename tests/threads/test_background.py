import signal
import threading
import time

from recorders._threads import BackgroundThread


def blocked_signals():
    return signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_background_thread_blocks_signals_but_not_faults_and_leaves_its_starter_alone():
    before = blocked_signals()
    seen = set()
    thread = BackgroundThread("test", lambda: seen.update(blocked_signals()))
    thread.start()
    thread.join(1e300)
    assert {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD} <= seen
    assert signal.SIGSEGV not in seen
    assert blocked_signals() == before
    assert (thread.name, thread.daemon) == ("recorders-test", True)


def test_a_background_thread_that_could_not_start_counts_as_ended(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    before = blocked_signals()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    thread = BackgroundThread("test", lambda: None)
    assert not thread.try_start()
    assert thread.join_until(time.monotonic() + 60)
    assert blocked_signals() == before
