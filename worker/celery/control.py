"""`celery inspect` and `celery control`, answered from the engine's jobs."""

import time
from datetime import UTC, datetime
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import control_command, inspect_command, nok

from worker.node.job import Job, State
from worker.queue.fleet import Fleet

_STATES = {State.CLAIMED: "reserved", State.RUNNING: "active", State.SETTLING: "ready"}


def _held(state: Any) -> list[Job]:
    held: list[Job] = state.consumer.controller.engine.held()
    return held


def _scheduled(state: Any) -> list[Job]:
    """The soonest in Redis, on this node's queues."""
    settings, jobs = state.app.bucketline_settings, []
    with settings.address.connect() as client:
        for line, due, raw in Fleet(client, settings.layout).soonest(
            list(state.app.amqp.queues.consume_from)
        ):
            jobs.append(Job(b"", line, len(raw), 0, State.SCHEDULED, due=due))
            jobs[-1].message.read_ends(raw)
    return jobs


def _described(state: Any, job: Job) -> dict[str, Any]:
    """As Celery describes a request. Arguments are the producer's short summary of them."""
    message, queue = job.message, job.line.queue
    return {
        "id": message.id,
        "name": message.task,
        "type": message.task,
        "args": message.headers.get("argsrepr", ""),
        "kwargs": message.headers.get("kwargsrepr", ""),
        "hostname": state.hostname,
        "time_start": time.time() - (time.monotonic() - job.started) if job.started else None,
        "acknowledged": False,
        "delivery_info": {"exchange": "", "routing_key": queue, "redelivered": job.deaths > 0},
        "worker_pid": None,
    }


@inspect_command(alias="dump_active")  # type: ignore[untyped-decorator]
def active(state: Any, **_: Any) -> list[dict[str, Any]]:
    """List the jobs that have started."""
    return [_described(state, job) for job in _held(state) if job.state is State.RUNNING]


@inspect_command(alias="dump_reserved")  # type: ignore[untyped-decorator]
def reserved(state: Any, **_: Any) -> list[dict[str, Any]]:
    """List the jobs that are about to start."""
    return [_described(state, job) for job in _held(state) if job.state is State.CLAIMED]


@inspect_command(alias="dump_schedule")  # type: ignore[untyped-decorator]
def scheduled(state: Any, **_: Any) -> list[dict[str, Any]]:
    """List the soonest jobs that wait for their eta."""
    return [
        {
            "eta": datetime.fromtimestamp(job.due or 0, UTC).isoformat(),
            "priority": 6,
            "request": _described(state, job),
        }
        for job in _scheduled(state)
    ]


@inspect_command(variadic="ids", signature="[id1 [id2 [... [idN]]]]")  # type: ignore[untyped-decorator]
def query_task(state: Any, ids: Any, **_: Any) -> dict[str, Any]:
    """Look up held and scheduled jobs by id."""
    wanted = set(maybe_list(ids))
    return {
        job.message.id: (_STATES.get(job.state, job.state.value), _described(state, job))
        for job in _scheduled(state) + _held(state)
        if job.message.id in wanted
    }


@inspect_command()  # type: ignore[untyped-decorator]
def stats(state: Any, **_: Any) -> dict[str, Any]:
    """Report Celery's statistics, without those that may hold passwords."""
    report: dict[str, Any] = state.consumer.controller.stats()
    broker = report["broker"] | {"transport_options": {}, "alternates": []}
    if (address := state.app.bucketline_settings.address).scheme == "unix":
        broker["hostname"] = str(address)
    return report | {"broker": broker}


@control_command(variadic="ignored")  # type: ignore[untyped-decorator]
def rate_limit(state: Any, **_: Any) -> Any:
    """Not supported."""
    return nok("Bucketline has no rate limits")


@control_command(variadic="ignored")  # type: ignore[untyped-decorator]
def time_limit(state: Any, **_: Any) -> Any:
    """Not supported."""
    return nok("send time_limit with the job instead")
