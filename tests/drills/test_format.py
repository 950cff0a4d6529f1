"""Format 1, written out literally. Every later release must open this."""

import json

from tests.conftest import bucketline
from tests.support.jobs import draw, expected_draw

BODY = (
    "W1siZm9sZF90b3dlbCIsICJGb2xkIHRoZSB0b3dlbC4iLCAiZXAtMSIsIDBdLCB7fSwge31d"  # a draw of frame 0
)
MESSAGE = '{"headers": {"task": "tasks.sample_prompt", "id": "<id>"}, "body": "' + BODY + '"}'
WHY = {
    "time": "2027-01-01T00:00:00Z",
    "list": "celery\x06\x163",
    "id": "dead",
    "task": "tasks.sample_prompt",
    "bytes": 150,
    "error": "ModelUnavailable",
    "reason": "cannot load the bank",
}


def test_queued_jobs_leases_and_dead_letters_of_format_1_open(redis, start):
    client = redis.client
    client.set("bucketline:format", "1")
    client.lpush("celery", MESSAGE.replace("<id>", "queued"))
    client.zadd("bucketline:leases", {"gone": 1})
    client.hset(
        "bucketline:held:gone", "000000000007.00001 celery", MESSAGE.replace("<id>", "held")
    )
    client.hset("bucketline:running", "held", "gone 000000000007.00001 celery")
    client.set("bucketline:trial:gone", "1 000000000007.00001 celery")
    client.hset("bucketline:dead", "letter", MESSAGE.replace("<id>", "dead"))
    client.hset("bucketline:dead:why", "letter", json.dumps(WHY))
    start()
    assert bucketline("dead", "replay", "dead", url=redis.url).returncode == 0
    results = [state["result"] for state in redis.states(["queued", "held", "dead"])]
    assert results == [expected_draw(draw()["kwargs"])] * 3
