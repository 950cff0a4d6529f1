"""Redis errors that do not pass by themselves."""

import pytest
from celery import chord

from benchmarks.rig import Server, until
from tests.conftest import bucketline, get, needs, status, stock_celery
from tests.support.jobs import draw, succeeded
from tests.support.messages import KWARGS, envelope
from worker.cli.private import free_port


def check(url):
    return bucketline("check", "bank", url=url, env={"BUCKETLINE_PROMPT_BANK": "toy"})


def test_a_queue_of_the_wrong_type_stops_only_itself(redis, start):
    redis.client.set("celery", "another app's string")
    node = start(metrics_port=(port := free_port()))
    step = {"task": draw()["task"], "kwargs": KWARGS, "immutable": True}
    step["options"] = {"task_id": "second", "queue": "celery"}
    redis.client.lpush("bucketline", envelope("first", [[], KWARGS, {"chain": [step]}]))
    assert succeeded(redis.states(["first"]) + redis.run([draw()], "celery\x06\x163"))
    assert "WRONGTYPE" in until(lambda: node.events("redis.refused"))[0]["cause"]
    assert (get(port, "/ready"), node.events("redis.unavailable")) == ("ok\n", [])
    assert "Redis refuses the queue celery: WRONGTYPE" in status(redis.url)["warnings"][0]
    checked = check(redis.url)
    assert (checked.returncode, "the queue celery: WRONGTYPE" in checked.stdout) == (1, True)
    with stock_celery(redis.url) as app:
        assert until(app.control.inspect([node.name]).ping)
    redis.client.delete("celery")
    assert succeeded(redis.states(["second"]))


@pytest.mark.parametrize(
    "narrowed",
    [["resetkeys", "~celery", "~bucketline*"], ["-lset"], ["-@scripting"]],
    ids=["no results", "no LSET", "no scripts"],
)
def test_under_a_narrow_acl_a_node_claims_nothing_until_it_is_widened(narrowed, redis, start):
    wide = ["SETUSER", "node", "on", ">word", "~*", "&*", "+@all"]
    redis.client.execute_command("ACL", *wide, *narrowed)
    url, ids = redis.url.replace("//", "//node:word@"), redis.push([draw()] * 3)
    node = start(url=url, metrics_port=(port := free_port()))
    until(lambda: node.events("redis.refused"))
    assert get(port, "/ready").startswith("503 Redis refuses")
    assert (check(url).returncode, redis.client.llen("celery")) == (1, 3)
    redis.client.execute_command("ACL", *wide)
    assert succeeded(redis.states(ids))
    assert check(url).returncode == 0


def test_results_that_are_refused_later_are_kept_until_they_are_allowed(redis, start):
    redis.client.execute_command("ACL", "SETUSER", "node", "on", ">word", "~*", "&*", "+@all")
    node = start(url=redis.url.replace("//", "//node:word@"))
    redis.run([draw()])
    redis.client.execute_command("ACL", "SETUSER", "node", "-set")
    ids = redis.push([draw()] * 3)
    assert until(lambda: node.events("redis.refused"))[0]["what"] == "storing results"
    redis.client.execute_command("ACL", "SETUSER", "node", "+set")
    assert succeeded(redis.states(ids))


def test_a_chord_that_redis_refuses_fails_alone(redis, start):
    with stock_celery(redis.url) as app:
        part = app.signature(draw()["task"], kwargs=KWARGS)
        body = chord([part], app.signature("next", queue="next"), app=app).delay()
    redis.client.set(f"celery-taskset-meta-{body.parent.id}.d", "a string")
    start()
    assert b"WRONGTYPE" in until(lambda: redis.client.hvals("bucketline:dead:why"))[0]
    assert succeeded(redis.run([draw()]))


def test_cluster_mode_is_named(stack, start, tmp_path):
    needs("redis-server")
    options = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    server = stack.enter_context(Server(tmp_path, *options))
    node = start(url=server.url)
    assert "cluster mode" in until(lambda: node.events("redis.refused"))[0]["cause"]
    checked = check(server.url)
    assert (checked.returncode, "cluster mode" in checked.stdout) == (1, True)


def test_check_leaves_nothing_that_a_node_would_count(redis):
    assert check(redis.url).returncode == 0
    assert set(redis.client.keys()) <= {b"bucketline:format", b"bucketline:departed"}
