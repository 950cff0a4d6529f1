"""`bucketline run` and `bucketline submit`."""

import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from bucketline.client import Client
from bucketline.errors import BucketlineError
from bucketline.wire import DEFAULT_QUEUE
from config.settings import Settings, load_settings
from worker.cli.jobfile import JobFile
from worker.cli.private import private_fleet, private_settings
from worker.cli.terminal import say
from worker.queue.fleet import Fleet

File = Annotated[
    Path,
    typer.Argument(help='JSON lines of {"task": ..., "kwargs": ...}, or - for standard input.'),
]


def run(file: File) -> None:
    """Run a job file on a private Redis and worker, and print one result a line."""
    load_settings()
    jobs = JobFile(file)
    last_words: deque[str] = deque(maxlen=1)
    with private_fleet() as (url, worker):
        relay = threading.Thread(target=_relay, args=(worker.stdout, last_words), daemon=True)
        relay.start()

        def require_worker() -> None:
            if worker.poll() is not None:
                relay.join(1)
                raise BucketlineError(f"the worker stopped: {''.join(last_words)}")

        plain = Settings(**private_settings(url))
        with Client(**plain.client_arguments(), timeout=None, limits=None) as client:
            succeeded = jobs.run(client, require_worker)
    raise typer.Exit(not succeeded)


def _relay(log: Iterable[bytes], last_words: deque[str]) -> None:
    """Tell what the worker's log says about slow things."""
    for line in log:
        last_words.append(line.decode(errors="replace").strip())
        event = json.loads(line) if line.startswith(b'{"') else {}
        if event.get("event") == "model.loading" and event["family"] in ("classifier", "reranker"):
            say(f"loading the {event['family']} {event['source']}")
        elif event.get("event") == "model.progress":
            say(f"  {event['family']}: {event['step']}")


def submit(
    file: File,
    queue: Annotated[str, typer.Option(help="The queue to send to.")] = DEFAULT_QUEUE,
    priority: Annotated[int, typer.Option(min=0, max=9, help="0 is the most urgent.")] = 0,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a worker.")] = 10,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reuse no stored result.")] = False,
) -> None:
    """Send a job file to a running fleet, and print one result a line.

    Results that an earlier run left in Redis are reused, so an interrupted run can be repeated.
    """
    settings = load_settings()
    jobs = JobFile(file)
    watch = _Watch(Fleet.of(settings), queue, wait)
    key = str(uuid.uuid4()) if fresh else watch.fingerprint()
    with Client(**settings.client_arguments(), timeout=None, limits=None) as client:
        succeeded = jobs.run(
            client, watch.check, queue=queue, priority=priority, idempotency_key=key
        )
    raise typer.Exit(not succeeded)


class _Watch:
    """Notices when no worker listens on the queue."""

    def __init__(self, fleet: Fleet, queue: str, patience: float) -> None:
        self._fleet, self._queue, self._patience = fleet, queue, patience
        self._next_check = 0.0

    def fingerprint(self) -> str:
        """What decides the fleet's answers. A result from before it changed is not reused."""
        while True:
            nodes = self._listeners()
            models = [model for node in nodes for model in node["models"]]
            if not any(
                model["family"] == "bank" and model["state"] == "loading" for model in models
            ):
                break
            time.sleep(0.1)
        facts = {f"seed {node['seed']}" for node in nodes}
        for model in models:
            known = model.get("digest") if model["family"] == "bank" else model.get("stamp")
            facts.add(f"{model['family']} {model['name']} {known or model['source']}")
        return json.dumps(["submit", self._queue, sorted(facts)])

    def check(self) -> None:
        if time.monotonic() > self._next_check:
            self._listeners()
            self._next_check = time.monotonic() + 1

    def _listeners(self) -> list[dict[str, Any]]:
        deadline = None
        while not (nodes := self._fleet.listening(self._queue)):
            nobody = f"no worker is listening on the queue {self._queue}"
            if deadline is None:
                deadline = time.monotonic() + self._patience
                say(f"{nobody}; waiting up to {self._patience:g} s")
            if time.monotonic() >= deadline:
                raise BucketlineError(
                    f"{nobody}; start one with `celery -A worker worker`, then run this again"
                )
            time.sleep(0.1)
        # The stream would take such results for lost, and send their jobs again for ever.
        if len(elsewhere := self._fleet.results_elsewhere(nodes)) == len(nodes):
            raise BucketlineError(elsewhere[0])
        return nodes
