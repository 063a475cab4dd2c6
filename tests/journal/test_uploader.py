import time

import pytest

from recorders.journal.stores import open_store
from recorders.journal.stores.uploader import Uploader


def test_flush_publishes_without_waiting_for_the_interval(monkeypatch):
    monkeypatch.setattr("recorders.journal.stores.uploader._FIRST_PAUSE_SECONDS", 3600)
    store = open_store("run")
    uploader = Uploader(store, "file", None, 3600)
    for size in (3, 6):
        uploader.append(b"abc")
        uploader.flush(time.monotonic() + 60)
        assert store.files() == {"file": size}
    uploader.close(time.monotonic() + 60)


def test_flush_says_when_the_store_did_not_take_the_data():
    uploader = Uploader(open_store("/dev/null/run"), "file", None, 3600)
    uploader.append(b"abc")
    with pytest.raises(OSError, match="in time"):
        uploader.flush(time.monotonic() + 0.05)
    with pytest.raises(OSError, match="not uploaded"):
        uploader.close(time.monotonic())
