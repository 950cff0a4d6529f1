"""The Prometheus metrics that jobs move. Labels never hold users' text."""

from functools import cache
from typing import Any

from prometheus_client import Counter, Histogram

from tasks import KINDS
from worker.node.job import Job
from worker.node.outcomes import Outcome

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_MODEL = ("family", "model")

JOBS = Counter("bucketline_jobs", "Jobs ended", ("kind", "outcome"))
SINCE_ENQUEUE = Histogram(
    "bucketline_since_enqueue_seconds",
    "Time from sending a job to its end",
    ("queue", "kind"),
    buckets=(*_SECONDS, 120, 300, 900, 3600),
)
WAIT = Histogram(
    "bucketline_wait_seconds", "Time a job waited on the node", _MODEL, buckets=_SECONDS
)
ENCODE = Histogram("bucketline_encode_seconds", "Time to encode a job", _MODEL, buckets=_SECONDS)
MODEL = Histogram("bucketline_model_seconds", "Time to run a batch", _MODEL, buckets=_SECONDS)
BATCH_ROWS = Histogram(
    "bucketline_batch_rows", "Rows in a batch", _MODEL, buckets=[2**n for n in range(8)]
)
REAL_TOKENS = Counter("bucketline_real_tokens", "Slots that held a token", (*_MODEL, "bucket"))
PADDED_TOKENS = Counter(
    "bucketline_padded_tokens", "Slots computed, padding included", (*_MODEL, "bucket")
)
REDELIVERIES = Counter("bucketline_redeliveries", "Jobs claimed after a node died holding them")
RESTARTS = Counter("bucketline_model_restarts", "Model processes lost to a fault", _MODEL)


@cache
def labelled(metric: Any, *labels: object) -> Any:
    """`labels` itself takes a lock and checks its arguments every time."""
    return metric.labels(*labels)


def count_job(job: Job, outcome: Outcome, now: float) -> None:
    task = job.message.task
    kind = task.removeprefix("tasks.") if task in KINDS else "other"
    if outcome.status == "FAILURE" and not outcome.stored:
        name = outcome.error_type.__name__
    elif outcome.status == "SUCCESS" and outcome.stored and task in KINDS:
        name = "duplicate"
    else:
        name = outcome.status.lower()
    labelled(JOBS, kind, name).inc()
    if job.queued is not None:
        labelled(SINCE_ENQUEUE, job.line.queue, kind).observe(job.queued + now - job.claimed)


def count_batch(
    model: tuple[str, str], bucket: int, rows: int, tokens: int, slots: int, seconds: float
) -> None:
    labelled(MODEL, *model).observe(seconds)
    labelled(BATCH_ROWS, *model).observe(rows)
    labelled(REAL_TOKENS, *model, bucket).inc(tokens)
    labelled(PADDED_TOKENS, *model, bucket).inc(slots)
