"""Many calls of one `AsyncClient` at once."""

import asyncio
import json
import random
import subprocess
import sys
from contextlib import closing

import pytest
import redis as redis_library

from benchmarks.proxy import Proxy
from benchmarks.rig import Server
from bucketline import AsyncClient, JobRevoked, ResultTimeout
from tests.support.jobs import draw, expected_draw
from worker.cli.private import free_port

DRAW = draw()["kwargs"]
CROWD = """
import asyncio, json, resource, sys
from bucketline import AsyncClient

async def main(url, draw):
    async with AsyncClient(url) as client:
        calls = (client.sample_prompt(**draw | {"frame_index": n}) for n in range(500))
        print(json.dumps([each.model_dump() for each in await asyncio.gather(*calls)]))

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
"""


def test_500_calls_fit_in_256_descriptors_and_share_their_commands(redis, start):
    start()
    redis.run([draw()])
    redis.client.config_resetstat()
    printed = subprocess.check_output([sys.executable, "-c", CROWD, redis.url, json.dumps(DRAW)])
    assert json.loads(printed) == [expected_draw(draw(n)["kwargs"]) for n in range(500)]
    assert redis.client.info("commandstats")["cmdstat_lpush"]["calls"] < 5


def test_calls_that_leave_fail_or_time_out_disturb_no_other(redis, start):
    redis.client.set("wrong type", "a string")
    start()

    async def call(client, frame, fate):
        options = {"timeout": {"queue": "unread", "timeout": 0.05}, "type": {"queue": "wrong type"}}
        options["cancel"] = {"queue": "unread"}
        handle = await client.submit.sample_prompt(**draw(frame)["kwargs"], **options.get(fate, {}))
        if fate == "cancel":
            await handle.cancel()
        result = await handle.result()
        await handle.forget()
        return result.model_dump()

    async def crowd(fates):
        async with AsyncClient(redis.url) as client:
            tasks = [asyncio.create_task(call(client, *each)) for each in enumerate(fates)]
            for task, fate in zip(tasks, fates, strict=True):
                if fate == "leave":
                    await asyncio.sleep(0)
                    task.cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    errors = {"timeout": ResultTimeout, "type": redis_library.ResponseError, "cancel": JobRevoked}
    fates = random.Random(0).choices(["answer", "leave", *errors], k=400)
    for frame, (fate, end) in enumerate(zip(fates, asyncio.run(crowd(fates)), strict=True)):
        if fate in errors:
            assert isinstance(end, errors[fate])
        elif fate == "answer" or not isinstance(end, asyncio.CancelledError):
            assert end == expected_draw(draw(frame)["kwargs"])


def test_waiting_calls_outlast_a_restart_and_a_failover(redis, stack, start, tmp_path):
    promoted = stack.enter_context(Server(tmp_path / "promoted"))
    proxy = stack.enter_context(closing(Proxy(redis.port)))
    start(url=promoted.url)

    async def crowd():
        async with AsyncClient(proxy.url, timeout=60) as client:
            calls = asyncio.gather(*(client.sample_prompt(**DRAW) for _ in range(20)))
            await asyncio.sleep(0.1)
            await client.submit.sample_prompt(**DRAW)  # so theirs were sent
            redis.kill()
            redis.start()
            await client.submit.sample_prompt(**DRAW)
            proxy.port = promoted.port
            redis.client.replicaof("127.0.0.1", free_port())
            promoted.client.lpush("bucketline", *redis.client.lrange("bucketline", 0, -1))
            return await calls

    assert [each.model_dump() for each in asyncio.run(crowd())] == [expected_draw(DRAW)] * 20


def test_closing_ends_the_calls_that_still_wait(redis):
    async def leave():
        async with AsyncClient(redis.url) as client:
            waiting = asyncio.create_task((await client.submit.sample_prompt(**DRAW)).result())
            await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="closed"):
            await waiting
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(leave())
