"""Celery's formats in Redis: queue lists, messages and result keys."""

import json
from binascii import b2a_base64
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from bucketline import errors

DEFAULT_QUEUE = "bucketline"
CELERY_QUEUE = "celery"  # Celery's default, where other apps may have tasks
RESULT_PREFIX = "celery-task-meta-"
RUNNING = "bucketline:running"
SCHEDULED_IDS = "bucketline:schedule:ids"
PRIORITY_SEPARATOR = "\x06\x16"
FINISHED = frozenset({"SUCCESS", "FAILURE", "REVOKED"})
_ERRORS: dict[str, type[errors.BucketlineError]] = {
    error.__name__: error for error in errors.BucketlineError.__subclasses__()
} | {"TaskRevokedError": errors.JobRevoked}

# Lua, shared by the client's and the worker's scripts: the state in a stored result.
STATUS_LUA = """
local function status(stored)
  if not stored then return nil end
  local first = string.match(stored, '^{"status": ?"(%u+)"')
  if first then return first end
  local ok, decoded = pcall(cjson.decode, stored)
  return ok and type(decoded) == 'table' and decoded.status or nil
end
"""
# Lua: an error from `redis.pcall` as a script's reply. Redis 6 puts words before its code, and
# clients would then not know it for a replica's.
AS_REPLY_LUA = """
local function as_reply(failure)
  return {err = string.match(failure.err, '^@user_script: ?%d+: %-(.*)') or failure.err}
end
"""


def queue_lists(queue: str) -> list[str]:
    """The four lists of a queue, most urgent first: priorities 0-2, 3-5, 6-8 and 9."""
    return [queue, *(f"{queue}{PRIORITY_SEPARATOR}{step}" for step in (3, 6, 9))]


def message(
    task: str,
    job_id: str,
    kwargs_json: bytes,
    queue: str = DEFAULT_QUEUE,
    priority: int = 0,
    expires: str | None = None,
) -> bytes:
    """A task message in Celery's protocol 2."""
    return to_json(
        {
            "headers": {"task": task, "id": job_id, "expires": expires},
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


def finished_state(stored: bytes | None) -> dict[str, Any] | None:
    """A stored result, if the job has ended."""
    state: dict[str, Any] | None = json.loads(stored) if stored else None
    return state if state and state["status"] in FINISHED else None


def stored_error(result: Mapping[str, Any]) -> errors.BucketlineError:
    """The exception that a stored FAILURE or REVOKED stands for."""
    name, parts = result.get("exc_type", "Error"), result.get("exc_message", "")
    text = " ".join(map(str, parts)) if isinstance(parts, list) else str(parts)
    return _ERRORS[name](text) if name in _ERRORS else errors.BucketlineError(f"{name}: {text}")
