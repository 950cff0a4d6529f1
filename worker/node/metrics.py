"""The Prometheus metrics that jobs move. Labels never hold users' text."""

from tasks import KINDS
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.tallies import Counter, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_MODEL = ("family", "model")
_KIND_OF = {task: task.removeprefix("tasks.") for task in KINDS}

JOBS = Counter("bucketline_jobs", "Jobs ended", ("kind", "outcome"))
SINCE_ENQUEUE = Histogram(
    "bucketline_since_enqueue_seconds",
    "Time from sending a job to its end",
    ("queue", "kind"),
    (*_SECONDS, 120, 300, 900, 3600),
)
WAIT = Histogram("bucketline_wait_seconds", "Time a job waited on the node", _MODEL, _SECONDS)
ENCODE = Histogram("bucketline_encode_seconds", "Time to encode a job", _MODEL, _SECONDS)
MODEL = Histogram("bucketline_model_seconds", "Time to run a batch", _MODEL, _SECONDS)
BATCH_ROWS = Histogram("bucketline_batch_rows", "Rows in a batch", _MODEL, [2**n for n in range(8)])
REAL_TOKENS = Counter("bucketline_real_tokens", "Slots that held a token", (*_MODEL, "bucket"))
PADDED_TOKENS = Counter(
    "bucketline_padded_tokens", "Slots computed, padding included", (*_MODEL, "bucket")
)
REDELIVERIES = Counter("bucketline_redeliveries", "Jobs claimed after a node died holding them")
RESTARTS = Counter("bucketline_model_restarts", "Model processes lost to a fault", _MODEL)


def count_job(job: Job, outcome: Outcome, now: float) -> None:
    kind = _KIND_OF.get(job.message.task, "other")
    if outcome.status == "FAILURE" and not outcome.stored:
        name = outcome.error_type.__name__
    elif outcome.status == "SUCCESS" and outcome.stored and kind != "other":
        name = "duplicate"
    else:
        name = outcome.status.lower()
    JOBS.totals[kind, name] += 1
    if job.queued is not None:
        SINCE_ENQUEUE.observe((job.line.queue, kind), job.queued + now - job.claimed)


def count_batch(
    model: tuple[str, str], bucket: int, rows: int, tokens: int, slots: int, seconds: float
) -> None:
    MODEL.observe(model, seconds)
    BATCH_ROWS.observe(model, rows)
    labels = *model, str(bucket)
    REAL_TOKENS.totals[labels] += tokens
    PADDED_TOKENS.totals[labels] += slots
