"""Turns spans into the SDK's, queues them, and sends them."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from itertools import islice

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator

from recorders.backends.labels import label_value
from recorders.backends.otel.sampling import Span, Timeline
from recorders.backends.otel.sender import Sender, SendError
from recorders.base import Update

_BATCH_SPANS = 256
_QUEUE_SPANS = 8192
_TEXT_BYTES = 12_000


class _Ids(IdGenerator):
    """Never uses the global `random`, which the trainer has seeded and relies on."""

    #: If set, the next span's ids are made from it. A later process can then repeat them.
    seed: str | None = None

    def generate_trace_id(self) -> int:
        return self._number(16)

    def generate_span_id(self) -> int:
        return self._number(8)

    def _number(self, size: int) -> int:
        seed = os.urandom(16) if self.seed is None else self.seed.encode()
        return int.from_bytes(hashlib.blake2b(seed, digest_size=size).digest(), "big") or 1


class Traces:
    """Keeps ended spans through an outage, up to a limit, with no thread of its own."""

    def __init__(self, sender: Sender, resource: Resource, sample_steps: int) -> None:
        self.sender = sender
        self._timeline = Timeline(sample_steps)
        self._ids = _Ids()
        # The provider reads the sampler and limits from the environment. It is not kept: while
        # it lives, every forked child starts a thread pool to detect its resource again.
        self._tracer = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        ).get_tracer("recorders")
        size = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "").strip()
        self._queue: deque[ReadableSpan] = deque(
            maxlen=(size.isdecimal() and int(size)) or _QUEUE_SPANS
        )

    def export(self, update: Update) -> None:
        """Sends the spans that have ended. Those that may yet be taken are kept after a failure."""
        dropped = 0
        for span in self._timeline.read(update):
            if ended := self._end(span, update):
                dropped += len(self._queue) == self._queue.maxlen
                self._queue.append(ended)
        try:
            while self._queue:
                batch = list(islice(self._queue, _BATCH_SPANS))
                try:
                    answer = self.sender.send(encode_spans(batch).SerializeToString(), update)
                except SendError as error:
                    if update.final or not error.passing:
                        dropped += len(self._queue)
                        self._queue.clear()
                    raise
                for _ in batch:
                    self._queue.popleft()
                response = ExportTraceServiceResponse.FromString(answer)
                dropped += response.partial_success.rejected_spans
        finally:
            if dropped:
                update.count("dropped_spans", dropped)

    def _start(self, span: Span, update: Update) -> trace.Span:
        if span.started is None:
            context, seed = Context(), None
            if span.parent:
                context = trace.set_span_in_context(self._start(span.parent, update), context)
            else:
                job = update.job
                seed = ascii((job.run, job.role, job.rank, round(span.start_ns / 1e6)))
            self._ids.seed = seed
            span.started = self._tracer.start_span(
                label_value(span.name, 256), context, start_time=span.start_ns
            )
        started: trace.Span = span.started
        return started

    def _end(self, span: Span, update: Update) -> ReadableSpan | None:
        """Returns None if the application's sampler does not want this trace."""
        live = self._start(span, update)
        if not isinstance(live, ReadableSpan):
            return None
        live.set_attributes(_attributes(span.attributes))
        if span.exception:
            live.add_event("exception", _attributes(span.exception), span.start_ns)
        if span.error:
            live.set_status(trace.StatusCode.ERROR, label_value(span.error))
        live.end(span.end_ns)
        return live


def _attributes(given: dict[str, object]) -> dict[str, str | int | float]:
    return {
        key: value if isinstance(value, int | float) else label_value(value, _TEXT_BYTES)
        for key, value in given.items()
        if value is not None
    }
