import asyncio
import itertools
import json
import multiprocessing
import pickle
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest

from bucketline import (
    AsyncClient,
    Client,
    InvalidJob,
    JobRevoked,
    JobTooLarge,
    Rerank,
    ResultTimeout,
)
from tests.conftest import bucketline
from tests.support.jobs import ANSWER, OTHERS, QUERY, TOPICS, draw, expected_draw, rerank

DRAW = draw()["kwargs"]


@pytest.fixture
def client(fleet):
    with Client(fleet.url, timeout=90) as connected:
        yield connected


def test_each_method_returns_its_typed_result_or_a_handle(client):
    assert client.classify("I forgot my password", TOPICS).results["topic"].label == "login"
    assert client.submit.rerank(QUERY, [*OTHERS, ANSWER]).result().results[0].index == 2
    assert client.sample_prompt(**DRAW).model_dump() == expected_draw(DRAW)
    assert (
        client.sample_prompts([DRAW, DRAW], priority=9)[1].prompt == expected_draw(DRAW)["prompt"]
    )


def test_the_async_client_does_the_same(fleet):
    async def lines():
        for frame in range(300):
            yield draw(frame)

    async def use():
        async with AsyncClient(fleet.url) as client:
            handle = await client.submit.sample_prompt(**DRAW)
            ranking, prompt = await asyncio.gather(
                client.rerank(QUERY, [*OTHERS, ANSWER]), handle.result()
            )
            with pytest.raises(InvalidJob, match="no reranker named"):
                await client.rerank(QUERY, [], model="absent")
            return ranking, prompt, [each.json async for each in client.stream(lines(), window=64)]

    ranking, prompt, streamed = asyncio.run(use())
    assert (ranking.results[0].index, prompt.model_dump()) == (2, expected_draw(DRAW))
    assert streamed == [expected_draw(draw(frame)["kwargs"]) for frame in range(300)]


def test_mistakes_are_raised_before_anything_is_sent(client, fleet):
    queue = str(uuid.uuid4())
    with pytest.raises(InvalidJob, match="top_k: unknown argument"):
        client.rerank(QUERY, OTHERS, top_k=1, queue=queue)
    with pytest.raises(InvalidJob, match="priority"):
        client.rerank(QUERY, OTHERS, priority=10, queue=queue)
    with pytest.raises(JobTooLarge, match="MAX_DOCUMENTS"):
        client.rerank(QUERY, ["a"] * 1001, queue=queue)
    assert not fleet.client.exists(queue)


def test_timeouts_and_expiry_are_exceptions(client):
    with pytest.raises(ResultTimeout, match="Is a worker listening"):
        client.sample_prompt(**DRAW, queue="nobody", timeout=0.1)
    with pytest.raises(JobRevoked, match="expired"):
        client.sample_prompt(**DRAW, expires=-1)


def test_a_key_names_one_job_only_with_the_same_arguments(client):
    key = str(uuid.uuid4())
    first, again, other = (
        client.submit.rerank(query, OTHERS, idempotency_key=key)
        for query in (QUERY, QUERY, "kettle")
    )
    assert first.id == again.id != other.id
    assert (
        first.result()
        == client.send(Rerank(query=QUERY, documents=OTHERS), idempotency_key=key).result()
    )
    assert other.result().results[0].index == 1
    assert client.submit.rerank(QUERY, OTHERS, idempotency_key=key + "2").id != first.id


def test_a_keyed_job_that_did_not_succeed_runs_again(client):
    key = str(uuid.uuid4())
    with pytest.raises(JobRevoked):
        client.sample_prompt(**DRAW, idempotency_key=key, expires=-1)
    assert client.sample_prompt(**DRAW, idempotency_key=key).model_dump() == expected_draw(DRAW)


def test_a_stream_keeps_order_and_goes_on_past_failures(client):
    ends = list(client.stream([rerank(), draw(0.5), "nonsense", draw(task="absent"), draw()]))
    assert [type(each.error) for each in ends] == [
        type(None),
        InvalidJob,
        InvalidJob,
        InvalidJob,
        type(None),
    ]
    assert ends[0].result().results[0].index == 1
    assert ends[4].json == expected_draw(DRAW)


@pytest.mark.parametrize("window", [1, 7, 100])
def test_a_stream_reads_no_further_ahead_than_its_window(client, window):
    frames = itertools.count()
    for done, finished in enumerate(
        itertools.islice(client.stream(map(draw, frames), window=window), 40)
    ):
        assert finished.json == expected_draw(draw(done)["kwargs"])
    assert next(frames) <= 40 + window


def test_a_cancelled_job_never_runs_and_an_ended_one_stays_ended(client, fleet):
    queue = str(uuid.uuid4())
    handle = client.submit.sample_prompt(**DRAW, queue=queue)
    assert handle.cancel()
    handle.forget()
    fleet.client.lmove(queue, "bucketline", "RIGHT", "LEFT")
    after = client.submit.sample_prompt(**DRAW)
    answer = after.result()
    with pytest.raises(JobRevoked, match="cancelled"):
        handle.result()
    assert (after.cancel(), after.result()) == (False, answer)
    after.forget()
    assert fleet.state(after.id) is None


def test_no_timeout_outlasts_the_one_that_the_job_was_sent_with(client, fleet):
    queue = str(uuid.uuid4())
    handle = client.submit.sample_prompt(**DRAW, queue=queue, timeout=timedelta(0))
    with pytest.raises(ResultTimeout):
        handle.result()
    threading.Timer(0.1, fleet.client.lmove, (queue, "bucketline", "RIGHT", "LEFT")).start()
    assert handle.result(timeout=None).model_dump() == expected_draw(DRAW)


def test_clients_and_handles_work_in_a_spawned_process(client, fleet):
    handle = client.submit.sample_prompt(**DRAW)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        calls = pool.submit(client.sample_prompt, **DRAW), pool.submit(handle.result)
        assert [call.result() for call in calls] == [handle.result()] * 2
    copy = pickle.loads(pickle.dumps(AsyncClient(fleet.url)))

    async def use():
        async with copy:
            return await copy.sample_prompt(**DRAW)

    assert asyncio.run(use()) == handle.result()


def test_a_job_can_decline_its_dead_letter(client, fleet):
    handles = [
        client.submit.sample_prompt(**DRAW, bank="absent", dead_letter=kept) for kept in (1, 0)
    ]
    assert [type(handle.wait().error) for handle in handles] == [InvalidJob] * 2
    notes = b"".join(fleet.client.hvals("bucketline:dead:why")).decode()
    assert [handle.id in notes for handle in handles] == [True, False]


def test_a_job_files_ids_come_back(fleet):
    lines = [draw() | {"id": "a"}, draw(0.5) | {"id": [2**70, "\ud800"]}, draw()]
    ended = bucketline("submit", "-", url=fleet.url, stdin="\n".join(map(json.dumps, lines)))
    results = list(map(json.loads, ended.stdout.splitlines()))
    assert [each.get("id", ...) for each in results] == [each.get("id", ...) for each in lines]
