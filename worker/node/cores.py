"""The node's cores, shared between its models."""

import asyncio
from typing import Protocol

from celery.utils.sysinfo import cpu_budget

_MOST_STREAMS = 8


def streams_and_threads(runtime: str, threads: int | None) -> tuple[int, int]:
    """Batches side by side beat one batch on more threads. Core ML takes one call at a time."""
    threads = threads or cpu_budget().count
    each = -(-threads // _MOST_STREAMS)
    return (1 if runtime == "coreml" else threads // each), threads


class Model(Protocol):
    @property
    def in_flight(self) -> int: ...

    def has_rows(self) -> bool: ...

    def can_queue_ahead(self) -> bool: ...

    def send_batch(self) -> None: ...


class Cores:
    """Keeps as many batches running as there are streams, across all models together."""

    def __init__(self, runtime: str, threads: int | None) -> None:
        self.streams, self.threads = streams_and_threads(runtime, threads)
        self.models: list[Model] = []
        self._due = False

    def is_busy(self) -> bool:
        return any(model.in_flight for model in self.models)

    def dispatch_soon(self) -> None:
        """After the jobs that arrived together have all been added."""
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self.dispatch)

    def dispatch(self) -> None:
        self._due = False
        while hungry := [model for model in self.models if model.has_rows()]:
            model = min(hungry, key=lambda model: model.in_flight)
            running = sum(other.in_flight for other in self.models)
            # An idle model never waits for another's batch, which may take seconds.
            if running >= self.streams and model.in_flight:
                has_node = running == model.in_flight
                if not (has_node and running < 2 * self.streams and model.can_queue_ahead()):
                    return
            model.send_batch()
            self.models.remove(model)
            self.models.append(model)
