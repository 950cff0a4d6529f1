"""Keys, sizes, overload, and callers and servers that leave."""

import json
import signal
import socket

import pytest

from benchmarks.rig import until
from bucketline.wire import DEFAULT_QUEUE
from tests.conftest import bucketline, hooked
from tests.support.jobs import classify, draw

DRAWS = {"draws": [draw()["kwargs"]]}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def call(stack):
    """Sends a request by hand, and returns its socket without waiting."""

    def call(gateway, body=DRAWS, path="/sample_prompts", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = "".join(
            f"{k}: {v}\r\n" for k, v in ({"Content-Length": len(body)} | headers).items()
        )
        caller = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), 30))
        caller.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode() + body)
        return caller

    return call


def code(caller):
    return int(caller.recv(4096).split()[1])


def queued(redis, count):
    until(lambda: redis.client.llen(DEFAULT_QUEUE) == count, 30)
    return [json.loads(each)["headers"] for each in redis.client.lrange(DEFAULT_QUEUE, 0, -1)]


def never_run(redis, start, jobs):
    """A node comes, and drains the queue."""
    start()
    redis.run([draw()], DEFAULT_QUEUE)
    until(lambda: not redis.client.llen(DEFAULT_QUEUE) + redis.leased())
    return [redis.state(job["id"])["status"] for job in jobs] == ["REVOKED"] * len(jobs)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", ""])
def test_no_other_address_is_bound_without_keys(host):
    ended = bucketline("gateway", "--host", host, "--port", 0)
    assert (ended.returncode, "set BUCKETLINE_API_KEYS" in ended.stderr) == (1, True)


def test_a_key_is_needed_where_there_are_keys(open_gateway, call):
    gateway = open_gateway("--host", "0.0.0.0", api_keys="sesame")
    for offered in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer é"):
        assert code(call(gateway, Authorization=offered)) == 401
    assert code(call(gateway, b"{", Authorization="bearer sesame")) == 400
    assert gateway.http.get("/health").status_code == 200
    assert "sesame" not in gateway.log.read_text()


def test_by_default_only_this_machines_programs_are_served(open_gateway, call):
    gateway = open_gateway()
    assert gateway.events("gateway.ready")[0]["host"] == "127.0.0.1"
    assert code(call(gateway, Origin="https://example.com")) == 403
    assert "/v2/rerank" in gateway.http.post("/v3/rerank").json()["message"]
    taken = bucketline("gateway", "--port", gateway.port)
    assert f"cannot listen on 127.0.0.1:{gateway.port}" in taken.stderr


def test_the_gateway_does_not_look_up_its_own_address(open_gateway, call):
    gateway = open_gateway(env=hooked(audit=True))
    assert code(call(gateway, b"{")) == 400
    assert "audit: gethostbyaddr" not in gateway.log.read_text()


def test_an_oversized_body_is_refused_unread(open_gateway, call):
    gateway = open_gateway(max_message_bytes=10_000)
    assert code(call(gateway, b"", **{"Content-Length": 10_001, "Expect": "100-continue"})) == 413
    assert code(call(gateway, b"", **{"Content-Length": 10**12})) == 413
    for content in (b" " * 10**7, iter([b" " * 4000] * 3)):
        refused = gateway.http.post("/classify", content=content)
        assert (refused.status_code, "MAX_MESSAGE_BYTES" in refused.text) == (413, True)


def test_overload_is_429_and_a_caller_that_leaves_cancels_its_jobs(
    open_gateway, call, redis, start
):
    gateway = open_gateway("--max-jobs", "3")
    callers = [call(gateway), call(gateway, {"inputs": [["a"], ["b"]]}, "/predict")]
    jobs = queued(redis, 3)
    refused = gateway.http.post("/rerank", json={"query": "a", "texts": ["b"]})
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert refused.json()["error_type"] == "Overloaded"
    for caller in callers:
        caller.close()
    assert never_run(redis, start, jobs)
    assert gateway.http.post("/classify", json=classify()["kwargs"]).status_code == 200


def test_large_bodies_fill_the_gateway_sooner(open_gateway, call):
    gateway = open_gateway("--max-jobs", "3")
    uploading = call(gateway, b"{", **{"Content-Length": 2**20})
    assert until(lambda: code(call(gateway, b"{")) == 429, 10)
    uploading.close()
    assert until(lambda: code(call(gateway, b"{")) == 400, 10)


def test_with_no_node_or_no_redis_a_caller_is_told(open_gateway, call, redis, start):
    gateway = open_gateway("--timeout", "1")
    slow, waiting = call(gateway, b"{", **{"Content-Length": 9}), call(gateway)
    jobs = queued(redis, 1)
    assert (code(slow), code(waiting)) == (408, 504)
    assert gateway.http.get("/ready").text == "no node listens on bucketline\n"
    assert never_run(redis, start, jobs)
    assert gateway.http.get("/ready").status_code == 200
    redis.kill()
    assert gateway.http.get("/ready").status_code == 503
    assert code(call(gateway)) in (503, 504)
    redis.start()
    assert until(lambda: code(call(gateway)) == 200)


def test_a_stopping_gateway_answers_those_who_wait(open_gateway, call, redis, start):
    gateway = open_gateway(drain_seconds=60)
    waiting = call(gateway)
    queued(redis, 1)
    gateway.process.send_signal(signal.SIGTERM)
    start()
    assert code(waiting) == 200
    gateway.process.wait(30)


def test_trace_context_goes_with_the_job(open_gateway, call, redis):
    gateway = open_gateway()
    call(gateway, traceparent=TRACE, tracestate="a=1")
    [job] = queued(redis, 1)
    assert (job["traceparent"], job["tracestate"]) == (TRACE, "a=1")
    call(gateway, traceparent="nonsense")
    assert "traceparent" not in queued(redis, 2)[0]
