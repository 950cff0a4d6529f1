"""Trace context and waiting times, through real nodes to an OTLP receiver on loopback."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.rig import until
from bucketline import Client, InvalidJob
from tests.conftest import hooked, stock_celery
from tests.support.jobs import TOPICS, draw
from worker.node.tracing import start_tracer

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "shop=7"}
DRAW = draw()["kwargs"]


@pytest.fixture
def receiver(stack):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append(ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.requests = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stack.callback(server.shutdown)
    return server


def headers_at(redis, key):
    return json.loads(until(lambda: redis.client.lindex(key, -1)))["headers"]


def test_jobs_and_their_chains_give_spans_in_the_callers_trace(redis, start, receiver):
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}"}
    with Client(redis.url) as client, stock_celery(redis.url) as app:
        sent = time.time_ns()
        handle = client.submit.classify("my secret password", TOPICS, **CONTEXT)
        node = start(env=hooked() | endpoint)
        meta = handle.result().meta
        client.sample_prompt(**DRAW, traceparent=f"00-{'1' * 32}-{CALLER}-00")  # not sampled
        with pytest.raises(InvalidJob):
            client.sample_prompt(**DRAW | {"task": "my secret task"}, **CONTEXT)
        first, second = (app.signature(draw()["task"], kwargs=DRAW, immutable=True) for _ in "12")
        last = (first.set(headers=CONTEXT) | second | app.signature("next", queue="next")).delay()
        onward = headers_at(redis, "next")
    node.process.terminate()
    assert node.process.wait(60) == 0

    batches = [each for request in receiver.requests for each in request.resource_spans]
    spans = [span for each in batches for scope in each.scope_spans for span in scope.spans]
    assert {(span.trace_id.hex(), span.trace_state) for span in spans} == {(TRACE, "shop=7")}
    assert "secret" not in str(batches)
    assert 'string_value: "bucketline"' in str(batches[0].resource)
    jobs = {
        each.value.string_value: span
        for span in spans
        for each in span.attributes
        if each.key == "messaging.message.id"
    }
    job = jobs[handle.id]
    stages = [span for span in spans if span.parent_span_id == job.span_id]
    assert (job.name, job.parent_span_id.hex()) == ("tasks.classify", CALLER)
    assert [span.name for span in stages] == ["wait", "encode", "wait for batch", "model"]
    times = [at for span in stages for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert times == sorted(times)
    assert times[0] - sent == pytest.approx(0, abs=2e8)
    assert (times[1] - times[0]) / 1e6 == pytest.approx(meta.queue_ms, abs=200)
    assert meta.queue_ms > 200 + meta.wait_ms  # it waited for the node to start
    assert [span.status.code for span in jobs.values()].count(2) == 1
    assert jobs[last.parent.id].parent_span_id == jobs[last.parent.parent.id].span_id
    assert onward["traceparent"] == f"00-{TRACE}-{jobs[last.parent.id].span_id.hex()}-01"


def test_unasked_a_node_imports_no_tracer_and_still_passes_the_context_on(redis, start):
    node = start(env=hooked() | {"PYTHONPROFILEIMPORTTIME": "1"})
    with stock_celery(redis.url) as app:
        began = time.time()
        step = app.signature(draw()["task"], kwargs=DRAW, headers=CONTEXT)
        (step | app.signature("next", queue="next")).delay()
        onward = headers_at(redis, "next")
    assert CONTEXT.items() <= onward.items()
    assert began < onward["enqueued_at"] < time.time()
    imported = node.log.read_text()  # redis-py itself imports some of the API, if it is installed
    assert "celery.worker" in imported
    assert not re.search(r"opentelemetry\.(sdk\.trace|exporter)", imported)


def test_a_client_sends_the_current_span_and_drops_a_bad_context(redis):
    with Client(redis.url) as client:
        client.submit.sample_prompt(**DRAW, queue="bad", traceparent="00-\ud800", tracestate="a=b")
        with TracerProvider().get_tracer("service").start_as_current_span("request") as span:
            client.submit.sample_prompt(**DRAW, queue="current")
    assert not CONTEXT.keys() & headers_at(redis, "bad").keys()
    assert f"-{span.context.span_id:016x}-" in headers_at(redis, "current")["traceparent"]


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"},
    ],
)
def test_the_standard_variables_turn_tracing_off(variables, monkeypatch, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.server_port}")
    start_tracer("node").close()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert start_tracer("node") is None
