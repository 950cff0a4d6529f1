"""From a message's bytes to what the node must know before it decides anything."""

import time
from collections.abc import Mapping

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
    job: Job, raw: bytes, settings: Settings, directory: Directory, backlogs: Mapping[Route, float]
) -> None:
    """Fill in the job's message, and then one of its route, its due time or its error."""
    message = job.message
    try:
        _read_message(job, raw, settings)
        if enqueued := message.enqueued:
            job.queued = max(time.time() - enqueued, 0)
        if message.eta and (due := min(message.eta, message.expires or message.eta)) > time.time():
            job.due = due
            return
        if kind := KINDS.get(message.task):
            job.arguments = kind.job.parse(message.args, message.kwargs)
            job.arguments.check(settings)
        route = directory.route(message.task, job.arguments)
        if job.claimed - backlogs.get(route, job.claimed) > _STALE_SECONDS:
            job.error = reason_to_stop(job, job.claimed)
        job.route = () if job.error else route
    except JobTooLarge as error:
        # With no id there is nobody to tell, so the message is kept.
        job.error = error if message.id else Unreadable(str(error))
    except Exception as error:
        job.error = error


def _read_message(job: Job, raw: bytes, settings: Settings) -> None:
    if job.strikes >= MOST_STRIKES:
        job.message.read_ends(raw)
        raise InferenceFailed(f"run alone, the job killed its worker {job.strikes} times")
    if job.size > settings.max_message_bytes:
        job.message.read_ends(raw)
        settings.require("max_message_bytes", job.size, "bytes in the message")
    job.message.read(raw, settings)
