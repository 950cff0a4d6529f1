"""A job whose rows are under way, and how their logits become its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from models.batcher import Entry
from models.runtimes.base import Loaded
from tasks.kind import Plan
from worker.node import metrics
from worker.node.job import Job
from worker.node.outcomes import Outcome


@dataclass(slots=True, eq=False)
class Run:
    job: Job
    plan: Plan
    logits: list[Any]
    missing: int  # rows
    encode_seconds: float
    tokens: int = 0
    model_seconds: float = 0  # its share of its batches
    first_sent: float = 0
    bucket: int = 0


def hand_out(
    entries: Sequence[Entry[Run]],
    logits: list[float],
    outputs: int,
    bucket: int,
    seconds_a_token: float,
) -> list[Run]:
    """Give a batch's logits to their rows. Returns the runs that now have them all."""
    answered, end = [], 0
    for entry in entries:
        run = entry.owner
        run.logits[entry.index] = logits[end : (end := end + entry.markers * outputs)]
        run.model_seconds += entry.length * seconds_a_token
        if bucket > run.bucket:
            run.bucket = bucket
        run.missing -= 1
        if not run.missing:
            answered.append(run)
    return answered


def conclude(runs: Sequence[Run], model: str, loaded: Loaded, labels: tuple[str, str]) -> None:
    """End these runs' jobs, a step at a time as in `for_each`."""
    decoded = []
    for run in runs:
        try:
            decoded.append((run, run.plan.decode(run.logits)))
        except Exception as error:
            run.job.conclude(error)
    for run, result in decoded:
        job = run.job
        waited = max((run.first_sent or job.started) - job.claimed - run.encode_seconds, 0)
        metrics.WAIT.observe(labels, waited)
        metrics.ENCODE.observe(labels, run.encode_seconds)
        result["meta"] = {
            "model": model,
            "runtime": loaded.runtime,
            "precision": loaded.precision,
            "bucket": run.bucket,
            "tokens": run.tokens,
            "rows": len(run.logits),
            "truncated": run.plan.truncated,
            "queue_ms": None if job.queued is None else _ms(job.queued),
            "wait_ms": _ms(waited),
            "encode_ms": _ms(run.encode_seconds),
            "model_ms": _ms(run.model_seconds),
        }
    for run, result in decoded:
        run.job.conclude(Outcome("SUCCESS", result))


def _ms(seconds: float) -> float:
    """To the microsecond. `round` with digits goes through text, and is far slower."""
    return round(seconds * 1e6) / 1000
