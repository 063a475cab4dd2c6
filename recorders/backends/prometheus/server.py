"""The page that Prometheus scrapes.

prometheus-client's own server stays open in forked children, prints its errors, and cannot tell
when it was last scraped.
"""

from __future__ import annotations

import contextlib
import gzip
import os
import socket
import socketserver
import threading
import time
import weakref
from collections import deque
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Metric, MetricsHandler

from recorders._threads import BackgroundThread
from recorders._threads.recorder_log import recorder_log
from recorders.backends.prometheus.large_page import CONTENT_TYPE, encode_page

# How late a scrape may be, and the time kept back to close before the deadline.
_LATE_SECONDS = 1.0
_CLOSE_SECONDS = 0.3
#: A page with this many samples, as of `watch DIR`, is written by `encode_page`.
_LARGE_SAMPLES = 2000


class _Handler(MetricsHandler):
    server: ScrapeServer
    # A client that connects and says nothing must not keep a thread for ever.
    timeout = 10

    def do_GET(self) -> None:
        self.registry = registry = self.server.registry
        families = list(registry.collect())
        if "?" in self.path or sum(len(family.samples) for family in families) < _LARGE_SAMPLES:
            super().do_GET()
        else:
            self._send_large_page(families)
        self.server.note_scrape(registry)

    def _send_large_page(self, families: list[Metric]) -> None:
        body = encode_page(families)
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body)


class ScrapeServer(socketserver.ThreadingTCPServer):
    """Serves whatever `registry` is, on daemon threads, from the moment it is made."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.registry = registry
        self._scraped = threading.Condition()
        self._scrape_times: deque[float] = deque(maxlen=4)
        self._last_served: CollectorRegistry | None = None
        if ":" in host:
            self.address_family = socket.AF_INET6
        super().__init__((host, port), _Handler)
        _servers.add(self)
        self.port: int = self.socket.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/metrics"
        self._thread = BackgroundThread("prometheus-http", self.serve_forever)
        self._thread.start()

    def note_scrape(self, registry: CollectorRegistry) -> None:
        with self._scraped:
            self._scrape_times.append(time.monotonic())
            self._last_served = registry
            self._scraped.notify_all()

    def wait_for_scrape(self, deadline: float) -> None:
        """Lets the present registry be scraped, if the rhythm so far has that due in time."""
        with self._scraped:
            gaps = [later - earlier for earlier, later in pairwise(self._scrape_times)]
            if not gaps:
                return
            due = self._scrape_times[-1] + max(gaps)
            if due < deadline - _CLOSE_SECONDS:
                until = min(due + _LATE_SECONDS, deadline - _CLOSE_SECONDS)
                self._scraped.wait_for(
                    lambda: self._last_served is self.registry, until - time.monotonic()
                )

    def stop(self) -> None:
        """Frees the port and ends the thread."""
        # On Linux this wakes the thread at once, rather than at its next poll.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self._thread.join()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        recorder_log.debug("prometheus: a scrape failed", exc_info=True)


_servers: weakref.WeakSet[ScrapeServer] = weakref.WeakSet()


def _let_go() -> None:
    # A loader's worker that outlived a killed trainer would keep the port from the next attempt.
    for server in _servers:
        server.socket.close()


os.register_at_fork(after_in_child=_let_go)
