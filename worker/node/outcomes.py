"""How a job ended, and its states as Celery stores them."""

import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from celery.exceptions import TaskRevokedError
from pydantic_core import to_json

from bucketline import wire
from bucketline.errors import InvalidJob
from worker.node.job import Job
from worker.queue.store import Settlement


@dataclass(slots=True)
class Outcome:
    status: str
    value: Any = None  # the result, or the exception
    stored: bool = False  # it stands in Redis already
    followed: bool = False  # Celery has sent what follows it

    @classmethod
    def of(cls, error: Exception) -> Outcome:
        return cls("REVOKED" if isinstance(error, TaskRevokedError) else "FAILURE", error)

    @property
    def error_type(self) -> type:
        return InvalidJob if isinstance(self.value, InvalidJob) else type(self.value)

    @property
    def error_text(self) -> str:
        return str(self.value).encode(errors="backslashreplace").decode()

    def settlement(self, job: Job, children: Any = ()) -> Settlement:
        return Settlement(
            job.tag, job.message.id, self.result(job, children), self.dead_letter(job)
        )

    def result(self, job: Job, children: Any = ()) -> bytes:
        """The value for the job's result key, or nothing if none is to be stored."""
        if self.stored:
            return b""
        if self.status == "SUCCESS":
            return _state(job, self.status, self.value, children)
        kind = self.error_type
        error = wire.exception(kind.__module__, kind.__name__, self.error_text)
        return _state(job, self.status, error, children)

    def dead_letter(self, job: Job) -> bytes:
        """The note to keep with the message, or nothing if it is not to be kept."""
        if self.status == "SUCCESS" or not getattr(self.value, "dead_letter", False):
            return b""
        if job.message.headers.get("dead_letter") is False:
            return b""
        return to_json(
            {
                "time": datetime.now(UTC),
                "list": job.line.key,
                "id": job.message.id,
                "task": job.message.task,
                "bytes": job.size,
                "error": self.error_type.__name__,
                "reason": self.error_text,
            }
        )


def started(job: Job, worker: str) -> bytes:
    """The state of a job of ours that is about to run. Celery stores a guest's."""
    if job.error or job.arguments is None:
        return b""
    return _state(job, "STARTED", {"pid": os.getpid(), "hostname": worker})


def extended(job: Job, worker: str) -> bytes:
    """What Celery's `result_extended` adds to a state."""
    message, headers = job.message, job.message.headers
    members = {
        "name": message.task,
        "args": message.args,
        "kwargs": message.kwargs,
        "worker": worker,
        "retries": headers.get("retries", 0),
        "queue": job.line.queue,
    }
    if isinstance(stamps := headers.get("stamps"), dict) and stamps:
        taken = {*members, *wire.state("", None, ""), "group_id", "parent_id", "stamped_headers"}
        members["stamped_headers"] = headers.get("stamped_headers")
        members |= {name: value for name, value in stamps.items() if name not in taken}
    # pydantic refuses half of a surrogate pair, which arguments may hold.
    return json.dumps(members)[1:-1].encode()


def _state(job: Job, status: str, result: Any, children: Any = ()) -> bytes:
    headers = job.message.headers
    if not job.message.id or headers.get("ignore_result") is True:
        return b""
    state = wire.state(status, result, job.message.id, children)
    if group := headers.get("group"):
        state["group_id"] = group
    if parent := headers.get("parent_id"):
        state["parent_id"] = parent
    return b"%s,%s}" % (to_json(state)[:-1], job.extended) if job.extended else to_json(state)
