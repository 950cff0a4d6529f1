"""Celery's formats in Redis: queue lists, messages and result keys."""

import json
import time
from binascii import b2a_base64
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Any

from pydantic_core import to_json

from bucketline import errors

DEFAULT_QUEUE = "bucketline"
CELERY_QUEUE = "celery"  # Celery's default, where other apps may have tasks
RESULT_PREFIX = "celery-task-meta-"
PRIORITY_STEPS = (0, 3, 6, 9)
PRIORITY_SEPARATOR = "\x06\x16"
FINISHED = frozenset({"SUCCESS", "FAILURE", "REVOKED"})
ENQUEUED = "enqueued_at"  # our header for when a message was sent, in seconds since 1970
STARTED_BEGINS = b'{"status":"STARTED"'
_ERRORS: dict[str, type[errors.BucketlineError]] = {
    error.__name__: error for error in errors.BucketlineError.__subclasses__()
} | {"TaskRevokedError": errors.JobRevoked}


def queue_lists(
    queue: str, steps: Iterable[int] = PRIORITY_STEPS, sep: str = PRIORITY_SEPARATOR
) -> list[str]:
    """A queue's list for each step of priority."""
    return [f"{queue}{sep}{step}" if step else queue for step in steps]


def message(
    task: str,
    job_id: str,
    kwargs_json: bytes,
    queue: str = DEFAULT_QUEUE,
    priority: int = 0,
    expires: str | None = None,
    more_headers: Mapping[str, Any] | None = None,
) -> bytes:
    """A task message in Celery's protocol 2."""
    headers = {"task": task, "id": job_id, "expires": expires, ENQUEUED: time.time()}
    return to_json(
        {
            "headers": {**headers, **more_headers} if more_headers else headers,
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "properties": {
                "body_encoding": "base64",
                "delivery_tag": job_id,
                "priority": priority,
                "delivery_info": {"exchange": "", "routing_key": queue},
            },
            "body": b2a_base64(b"[[],%s,{}]" % kwargs_json, newline=False),
        }
    )


def state(status: str, result: Any, job_id: str, children: Any = ()) -> dict[str, Any]:
    """What Celery stores under a job's id."""
    return {
        "status": status,  # first, where the scripts look for it
        "result": result,
        "traceback": None,
        "children": children,
        "date_done": datetime.now(timezone.utc) if status in FINISHED else None,
        "task_id": job_id,
    }


def exception(module: str, name: str, text: str) -> dict[str, Any]:
    """The result of a FAILURE or REVOKED."""
    return {"exc_type": name, "exc_message": [text], "exc_module": module}


def finished_state(stored: bytes | None) -> dict[str, Any] | None:
    """A stored result, if the job has ended."""
    found: dict[str, Any] | None = json.loads(stored) if stored else None
    return found if found and found["status"] in FINISHED else None


def stored_error(result: Mapping[str, Any]) -> errors.BucketlineError:
    """The exception that a stored FAILURE or REVOKED stands for."""
    name, parts = result.get("exc_type", "Error"), result.get("exc_message", "")
    text = " ".join(map(str, parts)) if isinstance(parts, list) else str(parts)
    return _ERRORS[name](text) if name in _ERRORS else errors.BucketlineError(f"{name}: {text}")
