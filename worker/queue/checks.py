"""Whether this Redis will do: what a node asks before it claims, and `bucketline check` too."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from redis import ResponseError

from bucketline import exchange, wire
from config.settings import Settings
from worker.queue.fleet import Fleet
from worker.queue.outages import NO_CLUSTER, cause_of, is_refusal
from worker.queue.store import Rules, Settlement, Store
from worker.queue.stranded import find_stranded

_NO_NODE = {
    "name": "check",
    "queues": [],
    "models": [],
    "runtime": "",
    "seed": 0,
    "jobs_per_second": 0,
}


async def examine(settings: Settings, more_queues: list[str]) -> tuple[list[str], list[str]]:
    """What Redis would refuse a node, and what puts jobs at risk."""
    async with settings.address.connect_async() as client:
        store, faults = Store(settings, client), []
        try:
            await client.delete(store.keys.unused)  # where a node would wait, this raises
        except ResponseError as error:
            if not is_refusal(error):
                raise
        try:
            async with asyncio.timeout(30):
                await rehearse(store)
                await store.renew([], json.dumps(_NO_NODE).encode(), b"")
                await store.leave()
        except ResponseError as error:
            return [cause_of(error)], []
        except TimeoutError:
            return ["Redis did not take the scripts within 30 s"], []
        with settings.address.connect() as blocking:
            fleet = Fleet(blocking, settings.layout)
            queues, stranded = fleet.queues(more_queues), find_stranded(fleet, more_queues)
            warnings = stranded.warnings + fleet.results_elsewhere(fleet.nodes())
        for line in (line for queue in queues for line in store.keys.lines(queue)):
            try:
                await store.claim(line.key, "none", {"other": 0, "unnamed": 0})
            except ResponseError as error:
                faults.append(f"the queue {line}: {cause_of(error)}")
        try:
            await client.publish(settings.layout.results + store.node, b"")
        except redis.RedisError as error:
            faults.append(f"Celery's `get` would not hear of results: {cause_of(error)}")
        return faults, await redis_risks(store) + warnings


async def redis_risks(store: Store) -> list[str]:
    """Settings under which jobs can be lost. INFO is allowed even where CONFIG is not."""
    info = await _info(store)
    if not info:
        return ["INFO is refused, so eviction and persistence could not be checked"]
    risks = []
    if tuple(map(int, str(info.get("redis_version", "7.0")).split(".")[:2])) < (6, 2):
        risks.append("Redis is older than 6.2, so idle nodes poll it and answer late")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        lost = "queued jobs" if policy.startswith("allkeys") else "results"
        risks.append(f"maxmemory-policy is {policy}: a full Redis deletes {lost}; set noeviction")
    if not info.get("aof_enabled"):
        risks.append("appendonly is no: a Redis crash loses recent jobs and results; set yes")
    return risks


async def rehearse(store: Store) -> None:
    """Take two made-up jobs through the real scripts, on a list of their own. Raises a refusal."""
    if (await _info(store)).get("cluster_enabled"):
        raise ResponseError(NO_CLUSTER)
    await store.require_format()
    name = store.keys.layout.own(f"rehearsal:{store.node}")
    first, second = (wire.message(task, name, b"{}") for task in ("first", "second"))
    only_second: Rules = {"task second": 1, "other": "leave", "unnamed": "leave"}
    try:
        await _settle(store, Settlement(b"", name, sends=[(name, first), (name, second)]))
        taken = (await store.claim(name, "second", only_second)).taken
        await store.hand_back([(each.tag, name) for each in taken])
        await store.claim(name, "none", {"other": "leave"})
        taken = (await store.claim(name, "all", {"other": 2})).taken
        await store.admit([(each.tag, name, None, b"") for each in taken[:1]])
        await _settle(store, *(Settlement(each.tag, name, b"{}") for each in taken))
        await store.promote()
        await store.reports(0)
    finally:
        with suppress(ResponseError):
            for key in (name, store.keys.held + store.node):
                await store.outages.outlast(partial(store.client.delete, key))
            script, ids = exchange.forget(store.keys.layout, name)
            await store.outages.outlast(partial(store.client.execute_command, *script, *ids))


async def _settle(store: Store, *settlements: Settlement) -> None:
    for cause in (await store.settle(settlements)).values():
        raise ResponseError(cause)


async def _info(store: Store) -> dict[str, Any]:
    try:
        info: dict[str, Any] = await store.outages.outlast(store.client.info)
    except ResponseError:
        return {}
    return info
