"""Odd and broken messages, and duplicates, through a real worker."""

import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rig import message, until
from tests.support.jobs import draw, expected_draw, failure, rerank
from tests.support.messages import KWARGS, READABLE, UNKNOWN, WITH_ID, WITHOUT_ID, envelope
from tests.worker.test_messages import damaged


def push(fleet, makers, queue):
    raws = {
        f"{name} {uuid.uuid4()}".replace(" ", "-").replace("'", "").replace(",", ""): make
        for name, make in makers.items()
    }
    raws = {job_id: make(job_id) for job_id, make in raws.items()}
    fleet.client.lpush(queue, *raws.values())
    return raws


@pytest.mark.parametrize("queue", ["bucketline", "celery"])
def test_what_real_producers_send_is_answered(fleet, queue):
    for state in fleet.states(list(push(fleet, READABLE, queue))):
        assert state["result"] == expected_draw(KWARGS), state["task_id"]


@pytest.mark.parametrize("queue", ["bucketline", "celery"])
def test_what_cannot_be_read_is_kept_byte_for_byte(fleet, queue):
    """On a shared queue too, unless it names another task."""
    fleet.client.delete("bucketline:dead", "bucketline:dead:why")
    fleet.client.lpush(queue, *WITHOUT_ID.values())
    raws = push(fleet, WITH_ID | (UNKNOWN if queue == "bucketline" else {}), queue)
    for state in fleet.states(list(raws)):
        assert failure(state).startswith("InvalidJob: "), state["task_id"]
    until(lambda: not fleet.leased())
    assert sorted(fleet.client.hvals("bucketline:dead")) == sorted(
        [*WITHOUT_ID.values(), *raws.values()]
    )
    assert fleet.run([draw()])[0]["status"] == "SUCCESS"


@settings(max_examples=8)
@given(st.lists(damaged, min_size=30, max_size=30))
def test_no_generated_message_stops_the_worker_or_stays_leased(fleet, raws):
    fleet.client.lpush("bucketline", *raws)
    assert fleet.run([draw()], "bucketline")[0]["status"] == "SUCCESS"
    until(lambda: not fleet.leased() and not fleet.client.llen("bucketline"), 20)


def test_an_oversized_message_is_refused_without_being_read(redis, start):
    node = start()
    redis.run([draw()])
    before = node.megabytes()
    redis.client.lpush(
        "celery", envelope("big", [[], KWARGS | {"x": "y" * 80_000_000}, {}]), b"x" * 20_000_000
    )
    assert "BUCKETLINE_MAX_MESSAGE_BYTES" in failure(redis.states(["big"])[0])
    [letter] = until(lambda: redis.client.hkeys("bucketline:dead"))
    assert redis.client.hstrlen("bucketline:dead", letter) == 20_000_000
    assert node.megabytes() - before < 30


def test_the_first_success_is_final(fleet):
    [job_id] = fleet.push([rerank()])
    fleet.wait([job_id])
    first = fleet.client.get(f"celery-task-meta-{job_id}")
    fleet.client.lpush(
        "celery",
        message(rerank("another"), job_id),
        message(draw(0.5), job_id),
        envelope(job_id, b"{"),
    )
    fleet.run([draw()])
    until(lambda: not fleet.leased())
    assert fleet.client.get(f"celery-task-meta-{job_id}") == first


def test_a_failure_is_not_final(fleet):
    [job_id] = fleet.push([draw(0.5)])
    assert fleet.states([job_id])[0]["status"] == "FAILURE"
    fleet.client.lpush("celery", message(draw(), job_id))
    assert until(lambda: fleet.state(job_id)["status"] == "SUCCESS")
