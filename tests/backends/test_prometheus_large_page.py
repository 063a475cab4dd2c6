"""The page of many runs, against prometheus-client's own."""

import gzip
import http.client
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from recorders import Job, Summary, Update
from recorders.backends.prometheus.families import Families, merged
from recorders.backends.prometheus.server import ScrapeServer
from tests.support.jsonl_runs import NASTY


@pytest.mark.parametrize("encoding", ["gzip", "identity"])
def test_a_large_page_is_the_one_that_prometheus_client_would_write(encoding):
    metadata = {NASTY: 'a "b" \\n\n\\', "9 é": NASTY}
    names = [f"{NASTY}{number}" for number in range(100)]
    families = merged(Families().read(Update((), Summary(n, metadata), Job(n))) for n in names)
    registry = SimpleNamespace(collect=lambda: families)
    server = ScrapeServer("127.0.0.1", 0, registry)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    try:
        headers = {"Accept-Encoding": encoding, "Accept": "application/openmetrics-text"}
        connection.request("GET", "/metrics", headers=headers)
        answer = connection.getresponse()
        body = answer.read()
    finally:
        connection.close()
        server.stop()
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert (gzip.decompress(body) if encoding == "gzip" else body) == generate_latest(registry)
