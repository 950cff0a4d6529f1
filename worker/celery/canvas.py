"""Where Celery's own machinery runs: chains, chords, callbacks, and tasks that are not ours."""

import json
import time
import uuid
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.app.trace import trace_task
from celery.exceptions import TaskRevokedError
from kombu.utils import json as kombu_json

from worker.celery.messages import Message
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.queue.outages import Outages


class Canvas:
    """Its methods block, and run on threads."""

    def __init__(self, app: Any, hostname: str, outages: Outages) -> None:
        self._app, self._hostname, self._outlast = app, hostname, outages.outlast_blocking

    def follow(self, message: Message, outcome: Outcome) -> None:
        """Store a job's outcome, then start what follows it.

        The job is acked only afterwards. If the node dies in between, the next delivery finds the
        result and starts the same tasks, under the same ids, with the same arguments.
        """
        backend, request = self._app.backend, Context(self._request(message))
        callbacks = [self._app.signature(each) for each in request.callbacks or ()]
        children = [
            callback.freeze(str(uuid.uuid5(uuid.NAMESPACE_OID, f"{message.id} {number}")))
            for number, callback in enumerate(callbacks)
        ]
        if request.chain and (step := request.chain[-1].get("options", {}).get("task_id")):
            children.append(self._app.AsyncResult(step))
        trail = [child.as_tuple() for child in children] if outcome.status == "SUCCESS" else []
        final = self._outlast(
            partial(backend.store_final, message.id, outcome.result(message, trail))
        )
        if final and final["status"] == "SUCCESS":
            outcome = Outcome("SUCCESS", final["result"])

        if request.chord:
            # Celery fails a chord whose callback it cannot send at once.
            request.chord = self._app.signature(request.chord)
            send = request.chord.delay
            request.chord.delay = lambda results: self._outlast(partial(send, results))
        if outcome.status == "SUCCESS":
            lineage = {"parent_id": message.id, "root_id": request.root_id or message.id}
            for callback in callbacks:
                self._outlast(partial(callback.apply_async, (outcome.value,), **lineage))
            if request.chain:
                step, rest = self._app.signature(request.chain[-1]), request.chain[:-1]
                self._outlast(partial(step.apply_async, (outcome.value,), chain=rest, **lineage))
            value = outcome.value
        else:
            revoked = outcome.status == "REVOKED"
            value = (
                TaskRevokedError("revoked") if revoked else outcome.error_type(outcome.error_text)
            )
            fail_rest = partial(backend.fail_what_follows, request, value, outcome.status)
            self._outlast(fail_rest)
        if request.chord:
            self._join_chord(request, outcome.status, value)

    def trace(self, job: Job) -> str:
        """Run a task that is registered with Celery but is no job of ours. Returns its state."""
        message = job.message
        args, kwargs = _revived([message.args, message.kwargs])
        request = self._request(message) | {
            "delivery_info": {"exchange": "", "routing_key": job.queue}
        }
        task = self._app.tasks[message.task]
        info = trace_task(task, message.id, args, kwargs, request, app=self._app).info
        return "SUCCESS" if info is None else str(info.state)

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


def _revived(value: Any) -> Any:
    """With the datetimes and other values that kombu encodes as objects."""
    return kombu_json.loads(json.dumps(value))
