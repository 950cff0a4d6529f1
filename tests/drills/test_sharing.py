"""A node beside other apps' tasks, and beside guests of its own."""

import time

from celery import Celery

from benchmarks.rig import message, until
from tests.conftest import status, stock_celery
from tests.support.jobs import draw, expected_draw, failure, succeeded
from tests.support.messages import KWARGS, POSITIONAL, READABLE, envelope

GUESTS = ("--include", "tests.support.guests")


def starmap(calls):
    task = {"task": "tasks.sample_prompt"}
    return {"task": "celery.starmap", "kwargs": {"task": task, "it": [POSITIONAL] * calls}}


def test_another_apps_tasks_stay_in_order_and_ours_behind_them_run(redis, start):
    for protocol in (1, 2):
        with Celery(broker=redis.url, set_as_current=False) as app:
            app.conf.task_protocol = protocol
            ours = app.signature("tasks.sample_prompt", kwargs=KWARGS)
            for options in ({}, {"serializer": "pickle"}, {"compression": "bzip2"}):
                app.send_task("mail.send", kwargs={"task": "tasks.rerank"}, link=ours, **options)
                app.send_task("celery.starmap", [{"task": "mail.send"}, [[1]]], **options)
            app.send_task("mail.send", ["x" * 17_000_000])
            app.send_task("mail.send", headers={"after": {"task": "tasks.rerank"}})
            app.send_task("почта.send", countdown=1)
            app.send_task("celery.backend_cleanup")
    many = (envelope(f"theirs-{n}", headers={"task": "mail.send"}) for n in range(10_000))
    redis.client.lpush("celery", *many)
    theirs = redis.client.lrange("celery", 0, -1)
    redis.client.lpush("celery", READABLE["protocol 1"]("old"))
    start()
    assert succeeded(redis.run([*map(draw, range(2000)), starmap(2)]) + redis.states(["old"]))
    assert redis.client.rpop("celery") == theirs.pop()  # as their own worker would
    assert succeeded(redis.run([draw()]))
    assert redis.client.lrange("celery", 0, -1) == theirs
    assert not redis.client.exists("bucketline:dead", "celery-task-meta-theirs-0")
    found = status(redis.url)
    assert found["untaken"]["celery"]["mail.send"] >= 10_000
    assert "of 'mail.send'" in found["warnings"][0]


def test_a_guest_that_one_node_has_is_left_to_it(redis, start):
    nodes = start(), start(*GUESTS)
    until(lambda: all(node.events("node.ready") for node in nodes))
    for queue in ("bucketline", "celery"):
        echoes = [{"task": "guests.echo", "kwargs": {"value": n}} for n in range(50)]
        assert [state["result"] for state in redis.run(echoes, queue)] == list(range(50))
    [state] = redis.run([{"task": "guests.nothing", "kwargs": {}}], "bucketline")
    assert failure(state).startswith("InvalidJob: task: 'guests.nothing'")


def test_a_backlog_of_starmaps_ends(redis, start):
    ids = redis.push([starmap(2)] * 600)
    start()
    assert [each["result"] for each in redis.states(ids)] == [[expected_draw(KWARGS)] * 2] * 600


def test_slow_guests_hold_up_and_reorder_nothing_else(redis, start, tmp_path):
    slow = redis.push([{"task": "guests.slow", "kwargs": {}}] * 5)
    start(*GUESTS)
    done = [state["date_done"] for state in redis.run(map(draw, range(5000)))]
    assert done == sorted(done)
    assert succeeded(redis.run([starmap(1), {"task": "guests.echo", "kwargs": {"value": 1}}]))
    assert redis.client.llen("celery") == 1
    (tmp_path / "go-on").touch()
    assert succeeded(redis.states(slow))


def test_a_guest_past_its_time_limit_fires_only_its_errback(redis, start, tmp_path):
    start(*GUESTS)
    with stock_celery(redis.url) as app:
        good, bad = (app.signature("service.hear", queue=name) for name in ("good", "bad"))
        sent = app.send_task("guests.slow", time_limit=0.3, link=good, link_error=bad)
    until(lambda: redis.client.exists("bad"))
    (tmp_path / "go-on").touch()
    until((tmp_path / "returned").exists)
    time.sleep(0.5)
    assert failure(redis.state(sent.id)).startswith("TimeLimitExceeded")
    assert (redis.client.llen("good"), redis.client.llen("bad")) == (0, 1)


def test_guests_retry_wait_for_jobs_and_save_groups(redis, start):
    start(*GUESTS)
    with stock_celery(redis.url) as app:
        assert app.send_task("guests.once_more").get(timeout=60) == 1
        asked = app.send_task("guests.ask", ["tasks.sample_prompt", KWARGS])
        assert asked.get(timeout=60) == expected_draw(KWARGS)
        app.send_task("guests.save_group", ["saved"]).get(timeout=60)
        assert [each.id for each in app.GroupResult.restore("saved").results] == ["part"]


def test_a_chain_on_our_queue_keeps_our_steps_there_and_no_others(redis, start):
    start("-Q", "bucketline")
    with stock_celery(redis.url) as app:
        first, second = (app.signature(draw()["task"], kwargs=KWARGS, immutable=True) for _ in "12")
        (first.set(queue="bucketline") | second | app.signature("mail.send")).delay()
    assert b'"mail.send"' in until(lambda: redis.client.lindex("celery", 0))


def test_a_backlog_is_there_to_be_counted_and_purged(redis, start, faults):
    job = {"task": "tasks.rerank", "kwargs": {"query": faults.gate, "documents": ["a " * 400]}}
    redis.client.lpush("bucketline", *(message(job, f"job-{n}") for n in range(1000)))
    start(env=faults.env)
    faults.reached()
    redis.run([draw()], "bucketline")
    with stock_celery(redis.url) as app, app.connection() as connection:
        assert connection.default_channel.queue_purge("bucketline") > 950
    faults.open()
    until(lambda: not redis.leased())
    assert len(redis.client.keys("celery-task-meta-job-*")) < 50
