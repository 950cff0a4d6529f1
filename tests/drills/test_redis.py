"""A Redis that restarts, fills up, goes silent, fails over or asks for credentials."""

import json
import subprocess
import time
from contextlib import closing
from functools import partial

import pytest
import redis as redis_library
import trustme
from celery import chord, group

from benchmarks.proxy import Proxy
from benchmarks.rig import Server, message, until
from bucketline import Client, ResultTimeout
from tests.conftest import bucketline, needs, stock_celery
from tests.support.jobs import draw, expected_draw, failure, rerank, succeeded
from tests.support.messages import POSITIONAL, envelope
from worker.cli.private import child, free_port

DRAW = draw()["kwargs"]


@pytest.mark.parametrize("durable", ["yes", "no"])
def test_held_jobs_and_finished_results_outlast_two_crashes(
    durable, stack, start, faults, tmp_path
):
    needs("redis-server")
    server = stack.enter_context(Server(tmp_path, "--appendonly", durable, "--appendfsync", "no"))
    node = start(url=server.url, env=faults.env, lease_seconds=1)
    ids = server.push([rerank(faults.gate)] * 4)
    faults.reached()
    until(lambda: server.leased() == 4)
    server.kill()
    server.start()
    time.sleep(0.5)
    server.kill()
    faults.open()
    time.sleep(2)
    server.start()
    assert succeeded(server.states(ids) + server.run([draw()]))
    with stock_celery(server.url) as app:
        assert until(app.control.inspect([node.name]).ping)


def test_a_node_started_before_redis_waits_for_it(redis, start):
    redis.kill()
    node = start()
    until(lambda: node.events("redis.unavailable"))
    redis.start()
    assert succeeded(redis.run([draw()]))


def test_a_queue_that_filled_redis_still_drains(redis, start):
    ids = redis.push(map(draw, range(2000)))
    redis.client.config_set("maxmemory", 1)
    with pytest.raises(redis_library.OutOfMemoryError):
        redis.push([draw()])
    start()
    assert [state["result"] for state in redis.states(ids)] == [
        expected_draw(draw(n)["kwargs"]) for n in range(2000)
    ]
    redis.client.config_set("maxmemory", 0)
    assert succeeded(redis.run([draw()]))


def test_half_open_connections_are_replaced(redis, start, stack):
    proxy = stack.enter_context(closing(Proxy(redis.port)))
    start(url=proxy.url)
    redis.run([draw()])
    proxy.go_silent()
    assert succeeded(redis.run([draw()]))


def test_a_claim_whose_reply_is_lost_loses_no_job(redis, start, stack):
    proxy = stack.enter_context(closing(Proxy(redis.port)))
    proxy.lose_reply_with = b".00001 celery"
    ids = redis.push(map(draw, range(20)))
    start(url=proxy.url)
    assert succeeded(redis.states(ids))
    assert proxy.lose_reply_with is None


def test_another_apps_unacked_messages_are_left_alone(redis, start):
    redis.client.hset(
        "unacked", "tag", json.dumps([json.loads(message(draw(), "theirs")), "", "theirs"])
    )
    redis.client.zadd("unacked_index", {"tag": 1})
    start()
    until(lambda: redis.client.pubsub_numpat() >= 2)  # Celery's own connection is up
    assert (redis.client.hlen("unacked"), redis.client.llen("theirs")) == (1, 0)


def test_a_newer_format_is_not_touched(redis, start):
    redis.client.set("bucketline:format", 2)
    redis.push([draw()])
    node = start()
    assert node.process.wait(60) == 1
    assert "upgrade this node" in node.events("node.failed")[0]["reason"]
    assert redis.client.llen("celery") == 1


def test_settings_that_lose_jobs_are_named(redis, start):
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    redis.client.config_set("appendonly", "no")
    node = start()
    risks = until(lambda: node.events("redis.risk")[1:] and node.events("redis.risk"))
    checked = bucketline("check", "toy", url=redis.url, env={"BUCKETLINE_RUNTIME": "openvino"})
    for said in (str(risks), checked.stdout):
        assert "maxmemory-policy is allkeys-lru" in said
        assert "appendonly is no" in said
    assert checked.returncode == 0, checked.stdout


def works_fully(url, node, server):
    """The engine, the client, and Celery's backend, which fails the rest of a broken chain."""
    with Client(url) as client:
        assert client.sample_prompt(**DRAW).model_dump() == expected_draw(DRAW)

    step = {
        "task": "tasks.sample_prompt",
        "kwargs": DRAW,
        "immutable": True,
        "options": {"task_id": node.name},
    }
    server.client.lpush("celery", envelope(f"before-{node.name}", [[], DRAW, {"chain": [step]}]))
    cut = step | {"options": {"task_id": f"cut-{node.name}"}}
    server.client.lpush("celery", envelope(f"bad-{node.name}", [[], {}, {"chain": [cut]}]))
    states = server.states([node.name, f"cut-{node.name}"])
    return [state["status"] for state in states] == ["SUCCESS", "FAILURE"]


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_an_acl_user_works_and_its_password_is_never_shown(program, stack, start, tmp_path):
    needs(program)
    users = [
        "--user",
        "default",
        "off",
        "--user",
        "node",
        "on",
        ">s3cret/@",
        "~*",
        "&*",
        "+@all",
        "-@admin",
    ]
    server = stack.enter_context(
        Server(
            tmp_path, *users, program=program, url="redis://node:s3cret%2F%40@127.0.0.1:{port}/3"
        )
    )
    node, refused = (
        start("-l", "debug", url=server.url),
        start(url=server.url.replace("node:", "other:")),
    )
    assert works_fully(server.url, node, server)
    until(lambda: refused.events("redis.unavailable"))
    status = bucketline("status", url=server.url.replace("node:", "other:"))
    assert status.returncode == 1
    assert "s3cret" not in node.log.read_text() + refused.log.read_text() + status.stderr


def test_tls_checks_the_certificate_by_default(stack, start, tmp_path):
    needs("redis-server")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "server.pem"
    )
    pem = tmp_path / "server.pem"
    options = "--port 0 --tls-port {port} --tls-auth-clients no"
    options += f" --tls-cert-file {pem} --tls-key-file {pem}"
    url = f"rediss://127.0.0.1:{{port}}/0?ssl_ca_certs={tmp_path}/ca.pem"
    server = stack.enter_context(Server(tmp_path, *options.split(), url=url))
    wary = start(url=server.url.partition("?")[0])
    assert (
        "CERTIFICATE_VERIFY_FAILED" in until(lambda: wary.events("redis.unavailable"))[0]["cause"]
    )
    assert until(
        lambda: any(
            "consumer: Cannot connect" in line and "CERTIFICATE" in line
            for line in wary.log.read_text().splitlines()
        )
    )
    assert works_fully(server.url, start(url=server.url), server)


def test_a_node_follows_a_sentinel_failover(redis, stack, start, tmp_path):
    options = ("--replicaof", "127.0.0.1", str(redis.port))
    redis.client.config_set("repl-diskless-sync-delay", 0)
    replica, port = stack.enter_context(Server(tmp_path / "replica", *options)), free_port()
    until(lambda: replica.client.info().get("master_link_status") == "up")
    (tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor jobs 127.0.0.1 {redis.port} 1\n"
        "sentinel down-after-milliseconds jobs 1000\nsentinel failover-timeout jobs 2000\n"
    )
    stack.enter_context(
        child(["redis-server", tmp_path / "sentinel.conf", "--sentinel"], stdout=subprocess.DEVNULL)
    )
    url = f"sentinel://127.0.0.1:{port}/0?master_name=jobs"
    node = start(url=url)
    assert succeeded(redis.run([draw()]))
    until(lambda: "known-replica" in (tmp_path / "sentinel.conf").read_text())
    redis.kill()
    until(lambda: replica.client.info()["role"] == "master")
    assert succeeded(replica.run([draw()]))
    assert works_fully(url, node, replica)


def test_remote_control_tells_no_password(stack, start, tmp_path):
    needs("redis-server")
    url, port = "redis://:s3cret@127.0.0.1:{port}/0", free_port()
    server = stack.enter_context(Server(tmp_path, "--requirepass", "s3cret", url=url))
    (tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass s3cret-too\n"
        f"sentinel monitor jobs 127.0.0.1 {server.port} 1\nsentinel auth-pass jobs s3cret\n"
    )
    stack.enter_context(
        child(["redis-server", tmp_path / "sentinel.conf", "--sentinel"], stdout=subprocess.DEVNULL)
    )
    host = f"sentinel://:s3cret@127.0.0.1:{port}/0"
    node = start("-l", "debug", url=f"{host};{host}?master_name=jobs&sentinel_password=s3cret-too")
    with stock_celery(server.url) as app:
        inspect = app.control.inspect([node.name], timeout=5)
        until(inspect.ping)
        replies = [
            getattr(inspect, command)()[node.name]
            for command in ("stats", "conf", "report", "active_queues")
        ]
    assert replies[0]["broker"]["port"] == port
    assert "s3cret" not in json.dumps(replies) + node.log.read_text()


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_chains_chords_and_maps_that_filled_redis_end(program, stack, start, tmp_path):
    needs(program)
    server = stack.enter_context(Server(tmp_path, program=program))
    with stock_celery(server.url) as app:

        def step(**changes):
            return app.signature(draw()["task"], kwargs=DRAW | changes, immutable=True)

        ends = [(step() | step()).delay() for _ in range(300)]
        ends += [chord([step(), step()], step(), app=app).delay() for _ in range(10)]
        ends += [(step() | group(step(), step(), app=app) | step()).delay() for _ in range(10)]
        ends.append(app.send_task("celery.starmap", [{"task": draw()["task"]}, [POSITIONAL]]))
        broken = (step(frame_index=0.5) | step()).delay()
    server.client.config_set("maxmemory", 1)
    start(url=server.url)
    assert succeeded(server.states([each.id for each in ends]))
    assert "frame_index" in failure(server.states([broken.id])[0])


def test_a_node_and_clients_leave_a_primary_that_became_a_replica(redis, stack, start, tmp_path):
    promoted = stack.enter_context(Server(tmp_path / "promoted"))
    proxy = stack.enter_context(closing(Proxy(redis.port)))
    node = start(url=proxy.url)
    sender, waiter = (stack.enter_context(Client(proxy.url, timeout=60)) for _ in range(2))
    sender.sample_prompt(**DRAW)
    handle = waiter.submit.sample_prompt(**DRAW, queue="later")
    with stock_celery(redis.url) as app:
        until(app.control.inspect([node.name]).ping)

    proxy.port = promoted.port
    redis.client.replicaof("127.0.0.1", free_port())  # it hears nothing of the new primary
    promoted.client.lpush("bucketline", redis.client.lindex("later", 0))
    assert handle.result().model_dump() == expected_draw(DRAW)
    assert sender.sample_prompt(**DRAW, idempotency_key="k").model_dump() == expected_draw(DRAW)
    assert works_fully(proxy.url, node, promoted)
    with stock_celery(promoted.url) as app:
        assert until(app.control.inspect([node.name]).ping, 30)


def test_a_distant_redis_gets_few_calls(redis, start, stack):
    proxy = stack.enter_context(closing(Proxy(redis.port, delay=0.02)))
    start(url=proxy.url)
    redis.run([draw()])
    redis.client.config_resetstat()
    assert succeeded(redis.run(map(draw, range(5000))))
    assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 150


@pytest.mark.parametrize("loss", ["flushed", "expired"])
def test_a_stream_sends_again_what_redis_lost(loss, redis, start):
    with Client(redis.url, timeout=60) as client:
        lost = []

        def lose():
            if not lost and loss == "flushed":
                lost.append(redis.client.flushall())
                start()
            elif not lost:
                start(result_ttl_seconds=1)
                until(lambda: not redis.client.llen("bucketline") and not redis.leased())
                lost.append(until(lambda: not redis.client.keys("celery-task-meta-*")))

        ends = list(client.stream(map(draw, range(600)), on_wait=lose))
    assert [each.json for each in ends] == [expected_draw(draw(n)["kwargs"]) for n in range(600)]


def test_a_stream_sends_nothing_twice_while_it_waits(redis):
    with Client(redis.url, timeout=3.5) as client, pytest.raises(ResultTimeout):
        list(client.stream(map(draw, range(10))))
    assert redis.client.llen("bucketline") == 10


@pytest.mark.parametrize("priority", [0, 9], ids=["the copy is behind", "the copy overtakes"])
def test_an_expired_copy_does_not_end_the_first_callers_job(priority, redis, start):
    with Client(redis.url, timeout=60) as client:
        submit = partial(client.submit.rerank, "refund", ["a", "b"], idempotency_key="k")
        first = submit(priority=priority)
        submit(expires=-1)
        start()
        assert len(first.result().results) == 2
    until(lambda: not redis.leased() and not redis.client.keys("bucketline:schedule*"))
    assert redis.state(first.id)["status"] == "SUCCESS"
