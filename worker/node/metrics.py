"""Prometheus metrics, with health and readiness on the same port. Labels never hold users' text."""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import Counter, Histogram, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from config.settings import SettingsError
from tasks import KINDS
from worker.node.outcomes import Outcome

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_MODEL = ("family", "model")

JOBS = Counter("bucketline_jobs", "Jobs ended", ("kind", "outcome"))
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


def count_job(task: str, outcome: Outcome) -> None:
    kind = task.removeprefix("tasks.") if task in KINDS else "other"
    if outcome.status == "FAILURE" and not outcome.stored:
        name = outcome.error_type.__name__
    elif outcome.status == "SUCCESS" and outcome.stored and task in KINDS:
        name = "duplicate"
    else:
        name = outcome.status.lower()
    labelled(JOBS, kind, name).inc()


def count_batch(
    model: tuple[str, str], bucket: int, rows: int, tokens: int, slots: int, seconds: float
) -> None:
    labelled(MODEL, *model).observe(seconds)
    labelled(BATCH_ROWS, *model).observe(rows)
    labelled(REAL_TOKENS, *model, bucket).inc(tokens)
    labelled(PADDED_TOKENS, *model, bucket).inc(slots)


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line in the log."""


def serve(host: str, port: int, checks: dict[str, Callable[[], str | None]]) -> None:
    """`checks` maps a path to a function that says what is wrong, or returns None."""
    exposition = make_wsgi_app()

    def application(environ: Any, respond: Any) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path in ("/", "/metrics"):
            return exposition(environ, respond)  # type: ignore[no-any-return]
        if path not in checks:
            status, text = "404 Not Found", f"try /metrics, {', '.join(checks)}"
        elif fault := checks[path]():
            status, text = "503 Service Unavailable", fault
        else:
            status, text = "200 OK", "ok"
        respond(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [text.encode() + b"\n"]

    try:
        server = make_server(host, port, application, ThreadingWSGIServer, _Quiet)
    except OSError as error:
        raise SettingsError(
            f"BUCKETLINE_METRICS_PORT: cannot listen on {host}:{port}: {error}"
        ) from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
