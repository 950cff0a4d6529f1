"""How a job ended, and that as Celery stores it."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery.exceptions import TaskRevokedError
from pydantic_core import to_json

from bucketline.errors import InvalidJob
from worker.celery.messages import Message
from worker.node.job import Job
from worker.queue.store import Settlement


class Outcome(NamedTuple):
    status: str
    value: Any = None  # the result, or the exception
    stored: bool = False  # it stands in Redis already
    followed: bool = False  # Celery has sent what follows it

    @classmethod
    def of(cls, error: Exception) -> "Outcome":
        return cls("REVOKED" if isinstance(error, TaskRevokedError) else "FAILURE", error)

    @property
    def error_type(self) -> type:
        return InvalidJob if isinstance(self.value, InvalidJob) else type(self.value)

    @property
    def error_text(self) -> str:
        return str(self.value).encode(errors="backslashreplace").decode()

    def settlement(self, job: Job, children: Any = ()) -> Settlement:
        message = job.message
        return Settlement(
            job.tag, message.id, self.result(message, children), self.dead_letter(job)
        )

    def result(self, message: Message, children: Any = ()) -> bytes:
        """The value for the job's result key, or nothing if none is to be stored."""
        headers = message.headers
        if self.stored or not message.id or headers.get("ignore_result") is True:
            return b""
        result = self.value
        if self.status != "SUCCESS":
            result = {
                "exc_type": self.error_type.__name__,
                "exc_message": [self.error_text],
                "exc_module": self.error_type.__module__,
            }
        state = {
            "status": self.status,  # first, where the scripts look for it
            "result": result,
            "traceback": None,
            "children": children,
            "date_done": datetime.now(UTC),
            "task_id": message.id,
        }
        if group := headers.get("group"):
            state["group_id"] = group
        if parent := headers.get("parent_id"):
            state["parent_id"] = parent
        return to_json(state)

    def dead_letter(self, job: Job) -> bytes:
        """The note to keep with the message, or nothing if it is not to be kept."""
        if not getattr(self.value, "dead_letter", False):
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
