"""Turns spans into the SDK's, queues them, and sends them."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from functools import partial

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator

from recorders.backends.labels import label_value
from recorders.backends.otel.sampling import SpanSampler, TraceSpan
from recorders.backends.otel.sender import Sender
from recorders.backends.retry import Message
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
        self._sampler = SpanSampler(sample_steps)
        self._batches: dict[Message, list[ReadableSpan]] = {}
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

    def messages(self, update: Update) -> list[Message]:
        """Queues the spans that have ended, and returns the whole queue in batches.

        On the final update, failures come first and then the newest, as time may run out.
        """
        for span in self._sampler.read(update):
            if ended := self._end(span, update):
                if len(self._queue) == self._queue.maxlen:
                    update.count("dropped_spans", 1)
                self._queue.append(ended)
        spans = list(self._queue)
        self._queue.clear()
        if update.final and len(spans) > _BATCH_SPANS:
            spans.sort(key=lambda span: (span.status.is_ok, -(span.end_time or 0)))
        self._batches = {}
        for first in range(0, len(spans), _BATCH_SPANS):
            batch = spans[first : first + _BATCH_SPANS]
            self._batches[self.sender.message(partial(self._send, batch, update))] = batch
        return list(self._batches)

    def requeue_unsent(self, update: Update) -> None:
        """Keeps the batches that a later export may deliver, and counts the other failed ones."""
        for message, batch in self._batches.items():
            if message.error and message.error.retryable and not update.final:
                self._queue.extend(batch)
            elif message.error:
                update.count("dropped_spans", len(batch))
        self._batches = {}

    def _send(self, batch: list[ReadableSpan], update: Update, timeout_seconds: float) -> None:
        answer = self.sender.send(encode_spans(batch), ExportTraceServiceResponse, timeout_seconds)
        if answer.rejected_spans:
            update.count("dropped_spans", answer.rejected_spans)

    def _start(self, span: TraceSpan, update: Update) -> trace.Span:
        if span.started is None:
            context = Context()
            seed = None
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

    def _end(self, span: TraceSpan, update: Update) -> ReadableSpan | None:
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
