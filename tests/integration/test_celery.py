"""What a stock Celery producer can do, on fakeredis and on redis-server."""

import base64
import json
import time
import uuid
from datetime import UTC, datetime

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError
from kombu import Exchange, Queue

from benchmarks.rig import until
from tests.conftest import stock_celery
from tests.support.jobs import draw, expected_draw, rerank


@pytest.fixture
def app(fleet):
    with stock_celery(fleet.url) as producer:
        subscribe = producer.backend.result_consumer._consume_from

        def subscribe_and_wait(job_id):
            """Celery does not wait for the reply, so fakeredis's threads can pass it."""
            subscribe(job_id)
            channel = producer.backend.get_key_for_task(job_id)
            until(lambda: fleet.client.pubsub_numsub(channel)[0][1], pause=0.001)

        producer.backend.result_consumer._consume_from = subscribe_and_wait
        yield producer


def signature(app, job, **options):
    return app.signature(job["task"], kwargs=job["kwargs"], **options)


def mailbox(app):
    """A task of another service, on a queue that no worker reads."""
    return app.signature("service.receive", queue=f"mailbox-{uuid.uuid4()}")


def received(fleet, box):
    raw = until(lambda: fleet.client.lindex(box.options["queue"], -1))
    return json.loads(base64.b64decode(json.loads(raw)["body"]))[0]


def test_get_returns_the_result_or_raises_the_error(app):
    sent = app.send_task("tasks.sample_prompt", args=list(draw()["kwargs"].values()))
    assert sent.get(timeout=60) == expected_draw(draw()["kwargs"])
    assert sent.date_done <= datetime.now(UTC)
    with pytest.raises(Exception, match="top_n") as raised:
        signature(app, rerank(top_n=0)).delay().get(timeout=60)
    assert raised.typename == "InvalidJob"


def test_a_chain_passes_each_result_on(app, fleet):
    box = mailbox(app)
    (signature(app, rerank()) | signature(app, draw(3), immutable=True) | box).delay()
    assert received(fleet, box) == [expected_draw(draw(3)["kwargs"])]


def test_a_next_step_keeps_its_priority_or_its_exchange(app, fleet):
    box, bound = mailbox(app), Queue(f"bound-{uuid.uuid4()}", Exchange("news"), "a.b")
    with app.connection() as connection:
        bound(connection.default_channel).declare()
    routed = app.signature("service.receive", exchange="news", routing_key="a.b")
    for step in (box.clone(priority=7), routed):
        (signature(app, draw()) | step).delay()
    assert until(lambda: fleet.client.exists(box.options["queue"] + "\x06\x166", bound.name) == 2)


def test_a_failure_ends_the_rest_of_its_chain(app):
    last = (signature(app, draw(0.5)) | signature(app, draw(), immutable=True)).delay()
    with pytest.raises(Exception, match="frame_index"):
        last.get(timeout=60)
    assert until(last.ready)
    assert last.state == "FAILURE"


def test_a_group_keeps_its_order(app):
    jobs = [draw(frame) for frame in range(20)]
    results = group(signature(app, job) for job in jobs).delay().get(timeout=60)
    assert results == [expected_draw(job["kwargs"]) for job in jobs]


def test_a_chord_sends_its_callback_once_with_every_part(app, fleet):
    box, jobs = mailbox(app), [draw(frame) for frame in range(20)]
    chord([signature(app, job) for job in jobs], box, app=app).delay()
    assert received(fleet, box) == [[expected_draw(job["kwargs"]) for job in jobs]]
    until(lambda: not fleet.leased())
    assert fleet.client.llen(box.options["queue"]) == 1


def test_a_failed_part_fails_its_chord(app):
    body = chord([signature(app, draw()), signature(app, draw(0.5))], mailbox(app), app=app).delay()
    until(body.ready)
    assert isinstance(body.result, ChordError)


def test_links_and_errbacks_are_called(app, fleet):
    linked = signature(app, draw()).apply_async(link=signature(app, draw(9), immutable=True))
    linked.get(timeout=60)
    assert linked.children[0].get(timeout=60) == expected_draw(draw(9)["kwargs"])
    box = mailbox(app)
    failed = signature(app, draw(0.5)).apply_async(link_error=box)
    assert received(fleet, box) == [failed.id]


def test_celerys_own_tasks_run(app):
    calls = [list(draw(frame)["kwargs"].values()) for frame in range(3)]
    mapped = app.send_task(
        "celery.starmap", kwargs={"task": {"task": "tasks.sample_prompt"}, "it": calls}
    )
    assert mapped.get(timeout=60) == [expected_draw(draw(frame)["kwargs"]) for frame in range(3)]


def test_countdown_waits_and_expires_does_not_run(app):
    sent_at = time.time()
    later = signature(app, draw()).apply_async(countdown=1)
    expired = signature(app, draw()).apply_async(countdown=0.5, expires=0.2)
    later.get(timeout=60)
    assert later.date_done.timestamp() >= sent_at + 1
    with pytest.raises(TaskRevokedError, match="expired"):
        expired.get(timeout=60)


def test_ignore_result_stores_nothing(app, fleet):
    box = mailbox(app)
    sent = app.send_task(
        name="tasks.sample_prompt", kwargs=draw()["kwargs"], ignore_result=True, link=box
    )
    assert received(fleet, box) == [expected_draw(draw()["kwargs"])]
    assert fleet.state(sent.id) is None


def test_inspect_sees_a_scheduled_job_and_revoke_ends_it(app, fleet):
    name = fleet.node.name
    inspect = app.control.inspect([name], timeout=5)
    until(inspect.ping)
    sent = signature(app, draw()).apply_async(countdown=3600)
    [entry] = until(lambda: inspect.scheduled()[name])
    assert entry["request"]["id"] == sent.id
    assert inspect.query_task(sent.id)[name][sent.id][0] == "scheduled"
    assert "tasks.rerank" in inspect.registered()[name]
    assert [queue["name"] for queue in inspect.active_queues()[name]] == ["bucketline", "celery"]
    fleet.run([draw()])
    assert inspect.stats()[name]["total"]["tasks.sample_prompt"] > 0
    sent.revoke()
    until(lambda: not fleet.client.keys("bucketline:schedule*") and not fleet.leased())
    assert sent.state == "REVOKED"


def test_events_reach_a_monitor(redis, start):
    start("-E")
    seen = []
    with stock_celery(redis.url) as app, app.connection() as connection:
        state = app.events.State()

        def on_event(event):
            state.event(event)
            seen.append(event["type"])
            if (
                not state.tasks
                and seen.count("worker-heartbeat") + seen.count("worker-online") == 1
            ):
                redis.push([draw(), draw(0.5)])
            receiver.should_stop = {"task-succeeded", "task-failed"} <= set(seen)

        receiver = app.events.Receiver(connection, handlers={"*": on_event})
        receiver.capture(timeout=60, wakeup=False)
    assert sorted((task.name, task.state) for task in state.tasks.values()) == [
        ("tasks.sample_prompt", "FAILURE"),
        ("tasks.sample_prompt", "SUCCESS"),
    ]
    assert "task-started" in seen


def test_queues_can_be_added_and_cancelled(redis, start):
    node = start("-Q", "first")
    with stock_celery(redis.url) as app:
        until(app.control.inspect(timeout=0.5).ping)
        app.control.add_consumer("second", reply=True, destination=[node.name])
        app.control.cancel_consumer("first", reply=True, destination=[node.name])
    assert redis.run([draw()], "second")[0]["status"] == "SUCCESS"
    time.sleep(0.5)
    redis.push([draw()], "first")
    redis.run([draw()], "second")
    assert redis.client.llen("first") == 1
