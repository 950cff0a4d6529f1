"""Where Celery's own machinery runs: chains, chords, callbacks, and guest tasks."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from celery.app.task import Context
from celery.app.trace import trace_task
from celery.exceptions import Ignore, TaskRevokedError
from kombu.utils import json as kombu_json

from bucketline.wire import ENQUEUED
from tasks import KINDS
from worker.celery.courier import collect
from worker.celery.messages import Message
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.queue.outages import Outages
from worker.queue.store import Settlement

current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)
_about_to_run: ContextVar[Job | None] = ContextVar("about_to_run", default=None)


def route_task(name: str, *_: Any, **__: Any) -> dict[str, str] | None:
    """A step of ours that names no queue does not leave our own for one that other apps read."""
    job = current_job.get()
    stays = job and not job.line.is_shared and name in KINDS
    return {"queue": job.line.queue} if job and stays else None


def stamp_task(headers: dict[str, Any], **_: Any) -> None:
    """What a node sends says when, and stays in the trace of the job that led to it."""
    headers[ENQUEUED] = time.time()
    if (job := current_job.get()) and (trace := job.trace_headers()):
        headers.pop("tracestate", None)
        headers.update(trace)


class Canvas:
    """All but `settlement` block, and run on threads."""

    def __init__(self, app: Any, hostname: str, outages: Outages) -> None:
        self._app, self._hostname, self._outlast = app, hostname, outages.outlast_blocking
        self.tasks = frozenset(app.tasks)
        for name in self.tasks - KINDS.keys():
            app.tasks[name].run = _ending_once(app.tasks[name].run)

    def settlement(self, job: Job, outcome: Outcome) -> Settlement | None:
        """A result with all that follows it, for one atomic step. None needs `follow`."""
        message, canvas = job.message, job.message.canvas or {}
        following = [*canvas.get("callbacks", ()), *canvas.get("chain", ())[-1:]]
        is_plain = not any(each.get("subtask_type") for each in following)
        if is_plain and outcome.status == "SUCCESS" and not outcome.stored:
            # Whatever goes wrong here goes wrong in `follow` too, which deals with it.
            with suppress(Exception):
                settlement = (
                    self._with_steps(job, outcome) if following else outcome.settlement(job)
                )
                if "chord" not in canvas:
                    return settlement
                if group := message.headers.get("group"):
                    index = message.headers.get("group_index")
                    settlement.part = self._app.backend.part(
                        message.id, group, index, outcome.value
                    )
                    return settlement
        return None

    def follow(self, job: Job, outcome: Outcome) -> None:
        """Store a job's outcome, then start what follows it.

        The job is acked only afterwards. If the node dies in between, the next delivery finds the
        result and starts the same tasks, under the same ids, with the same arguments.
        """
        backend, request = self._app.backend, Context(self._request(job.message))
        steps, trail = self._next_steps(request)
        result = outcome.result(job, trail if outcome.status == "SUCCESS" else [])
        final = self._outlast(partial(backend.store_final, request.id, result))
        if final and final["status"] == "SUCCESS":
            outcome = Outcome("SUCCESS", final["result"])
        with _working_on(job):
            if outcome.status == "SUCCESS":
                value = outcome.value
                for send in steps:
                    self._outlast(partial(send, (value,)))
            else:
                revoked = outcome.status == "REVOKED" and outcome.stored
                value = (
                    TaskRevokedError("revoked")
                    if revoked
                    else outcome.error_type(outcome.error_text)
                )
                self._outlast(partial(backend.fail_what_follows, request, value, outcome.status))
            if request.chord:
                self._join_chord(request, outcome.status, value)

    def trace(self, job: Job) -> str:
        """Run a guest task. Returns its state."""
        message = job.message
        args, kwargs = _revived([message.args, message.kwargs])
        delivery = {
            "exchange": "",
            "routing_key": job.line.queue,
            "priority": job.line.priority,
        }
        request = self._request(message) | {"delivery_info": delivery}
        task = self._app.tasks[message.task]
        _about_to_run.set(job)
        with _working_on(job):
            info = trace_task(task, message.id, args, kwargs, request, app=self._app).info
        return "SUCCESS" if info is None else str(info.state)

    def _with_steps(self, job: Job, outcome: Outcome) -> Settlement:
        with _working_on(job), collect() as sends:
            steps, trail = self._next_steps(Context(self._request(job.message)))
            for send in steps:
                send((outcome.value,))
        settlement = outcome.settlement(job, trail)
        settlement.sends = sends
        return settlement

    def _next_steps(self, request: Any) -> tuple[list[Callable[..., Any]], list[Any]]:
        """What sends each task that follows a success, and those tasks as a result lists them."""
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        steps, children = [], []
        for number, callback in enumerate(map(self._app.signature, request.callbacks or ())):
            callback_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{request.id} {number}")
            children.append(callback.freeze(str(callback_id)))
            steps.append(partial(callback.apply_async, **lineage))
        if request.chain:
            step = self._app.signature(request.chain[-1])
            steps.append(partial(step.apply_async, chain=request.chain[:-1], **lineage))
            if step.id:
                children.append(self._app.AsyncResult(step.id))
        return list(steps), [child.as_tuple() for child in children]

    def _join_chord(self, request: Any, status: str, value: Any) -> None:
        """Celery counts each part once. But a node may die while it holds the right to send the
        callback, so a part stays leased until the callback is sent or that right has lapsed."""
        backend, pause = self._app.backend, 0.01
        while True:
            self._outlast(partial(backend.on_chord_part_return, request, status, value))
            if not request.group or not self._outlast(partial(backend.is_joining, request.group)):
                return
            time.sleep(pause := min(2 * pause, 1))

    def _request(self, message: Message) -> dict[str, Any]:
        request: dict[str, Any] = _revived(message.headers | (message.canvas or {}))
        return request | {"hostname": self._hostname, "delivery_info": {}, "is_eager": False}


@contextmanager
def _working_on(job: Job) -> Iterator[None]:
    token = current_job.set(job)
    try:
        yield
    finally:
        current_job.reset(token)


def _ending_once(run: Callable[..., Any]) -> Callable[..., Any]:
    """A thread cannot be stopped. If its job has ended meanwhile, Celery must not end it again."""

    @wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        job = _about_to_run.get()
        _about_to_run.set(None)  # a task that this one calls is part of it
        try:
            return run(*args, **kwargs)
        finally:
            if job and not job.take_ending():
                raise Ignore

    return guarded


def _revived(value: Any) -> Any:
    """With the datetimes and other values that kombu encodes as objects."""
    return kombu_json.loads(json.dumps(value))
