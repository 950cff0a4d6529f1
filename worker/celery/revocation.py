"""Reasons to end a job without an answer: revoked, expired, or past its time limit."""

import time

from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from celery.utils.functional import maybe_list
from celery.worker import state

from worker.node.job import Job, State


def reason_to_stop(job: Job, now: float) -> Exception | None:
    message = job.message
    if message.id in state.revoked or (state.revoked_stamps and _has_revoked_stamp(job)):
        return TaskRevokedError("revoked")  # type: ignore[no-any-return]
    if job.state is State.CLAIMED:
        if message.expires is not None and time.time() > message.expires:
            return TaskRevokedError("expired")  # type: ignore[no-any-return]
    elif message.time_limit and now - job.started > message.time_limit:
        return TimeLimitExceeded(message.time_limit)  # type: ignore[no-any-return]
    return None


def _has_revoked_stamp(job: Job) -> bool:
    stamps = job.message.headers.get("stamps")
    return isinstance(stamps, dict) and any(
        value in maybe_list(state.revoked_stamps[name])
        for name, values in stamps.items()
        if name in state.revoked_stamps
        for value in maybe_list(values) or ()
    )
