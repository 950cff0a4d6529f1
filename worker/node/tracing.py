"""OpenTelemetry spans for jobs. Its SDK is loaded only if the standard variables ask for them.

A job's stages are timed anyway, so their spans are written afterwards, when it ends.
"""

import os
import threading
import time
from importlib import import_module
from typing import Any

import structlog

from bucketline.options import trace_headers
from tasks import KINDS
from worker.node.job import Job
from worker.node.outcomes import Outcome

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_FLUSH_SECONDS = 2
log = structlog.get_logger()


def start_tracer(node: str) -> Tracer | None:
    """These variables are often set for a whole cluster, so a fault in them stops no node."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    is_asked = "otlp" in exporters if exporters else _otlp_setting("ENDPOINT")
    if not is_asked or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if not (transport := _EXPORTERS.get(protocol)):
        log.warning("tracing.off", reason=f"the protocol must be {' or '.join(_EXPORTERS)}")
        return None
    try:
        module = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
        return Tracer(node, module.OTLPSpanExporter())
    except ImportError:
        needed = f"opentelemetry-sdk and opentelemetry-exporter-otlp-proto-{transport}"
        log.warning("tracing.off", reason=f"it needs {needed}")
    except ValueError as error:
        log.warning("tracing.off", reason=str(error))
    return None


def _otlp_setting(name: str) -> str | None:
    get = os.environ.get
    return get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get(f"OTEL_EXPORTER_OTLP_{name}")


class Tracer:
    """Spans hold ids, counts and error types, and never a job's text."""

    def __init__(self, node: str, exporter: Any) -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        defaults = Resource.create({"service.name": "bucketline", "service.instance.id": node})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._api, self._tracer = trace, self._provider.get_tracer("bucketline")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, job: Job, now: float) -> None:
        """The span starts when the job was sent. It is dropped if the job leaves without ending."""
        message = job.message
        job.span = self._tracer.start_span(
            message.task if message.task in KINDS or job.route else "unknown task",
            self._propagator.extract(trace_headers(message.headers)),
            self._api.SpanKind.CONSUMER,
            {
                "messaging.system": "celery",
                "messaging.destination.name": job.line.queue,
                "messaging.message.id": message.id,
            },
            start_time=_wall_ns(job.claimed - (job.queued or 0), now),
        )
        job.trace = {}
        self._propagator.inject(job.trace, self._api.set_span_in_context(job.span))

    def end(self, job: Job, outcome: Outcome, now: float) -> None:
        if not (span := job.span).is_recording():
            return
        stages = [("wait", job.claimed - (job.queued or 0), job.started or now)]
        if isinstance(outcome.value, dict) and (meta := outcome.value.get("meta")):
            span.set_attributes({f"bucketline.{k}": v for k, v in meta.items() if v is not None})
            encoded = job.started + meta["encode_ms"] / 1000
            sent = min(
                max(job.claimed + (meta["wait_ms"] + meta["encode_ms"]) / 1000, encoded), now
            )
            stages += [("encode", job.started, encoded), ("wait for batch", encoded, sent)]
            stages += [("model", sent, now)]
        parent, zero = self._api.set_span_in_context(span), _wall_ns(0, now)
        for name, start, end in stages:
            stage = self._tracer.start_span(name, parent, start_time=zero + round(start * 1e9))
            stage.end(zero + round(end * 1e9))
        span.set_attribute("bucketline.status", outcome.status)
        if outcome.status == "FAILURE":
            span.set_status(self._api.StatusCode.ERROR)
            if not outcome.stored:
                span.set_attribute("error.type", outcome.error_type.__name__)
        span.end()

    def close(self) -> None:
        """Send what is left, unless the receiver is slow."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _wall_ns(moment: float, now: float) -> int:
    return time.time_ns() - round((now - moment) * 1e9)
