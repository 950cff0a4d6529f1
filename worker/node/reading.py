"""From a message's bytes to what the node must know before it decides anything."""

import time
from collections.abc import Mapping, Sequence

from bucketline.errors import InferenceFailed, JobTooLarge
from config.settings import Settings
from tasks import KINDS
from worker.celery.messages import Unreadable
from worker.celery.revocation import reason_to_stop
from worker.node.directory import Directory
from worker.node.job import Job
from worker.node.trials import MOST_STRIKES
from worker.queue.offers import Route

_STALE_SECONDS = 10  # in a backlog this old, a job does not wait its turn to expire


def read(
    messages: Sequence[tuple[Job, bytes]],
    settings: Settings,
    directory: Directory,
    backlogs: Mapping[Route, float],
) -> None:
    """Fill in each job's message, and then one of its route, its due time or its error."""
    now = time.time()
    for job, raw in messages:
        try:
            _read_message(job, raw, settings, now)
        except Exception as error:
            _refuse(job, error)
    for job, _ in messages:
        if job.error or job.due:
            continue
        try:
            _find_route(job, settings, directory, backlogs)
        except Exception as error:
            _refuse(job, error)


def _refuse(job: Job, error: Exception) -> None:
    """With no id there is nobody to tell that a job is too large, so its message is kept."""
    is_untold = isinstance(error, JobTooLarge) and not job.message.id
    job.error = Unreadable(str(error)) if is_untold else error


def _find_route(
    job: Job, settings: Settings, directory: Directory, backlogs: Mapping[Route, float]
) -> None:
    message = job.message
    if kind := KINDS.get(message.task):
        job.arguments = kind.job.parse(message.args, message.kwargs)
        job.arguments.check(settings)
    route = directory.route(message.task, job.arguments)
    if job.claimed - backlogs.get(route, job.claimed) > _STALE_SECONDS:
        job.error = reason_to_stop(job, job.claimed)
    job.route = () if job.error else route


def _read_message(job: Job, raw: bytes, settings: Settings, now: float) -> None:
    message = job.message
    if job.strikes >= MOST_STRIKES:
        message.read_ends(raw)
        raise InferenceFailed(f"run alone, the job killed its worker {job.strikes} times")
    if job.size > settings.max_message_bytes:
        message.read_ends(raw)
        settings.require("max_message_bytes", job.size, "bytes in the message")
    message.read(raw, settings)
    if enqueued := message.enqueued:
        job.queued = max(now - enqueued, 0)
    if message.eta and (due := min(message.eta, message.expires or message.eta)) > now:
        job.due = due
