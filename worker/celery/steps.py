"""Running the engine inside a Celery worker.

Celery keeps its command line, signals, remote control and heartbeats. The engine takes the place of
its task consumer, which pops a message before recording it and dies of malformed ones.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kombu
import structlog
from celery import bootsteps, signals
from celery.app.amqp import AMQP
from celery.worker import state
from redis import ResponseError

from bucketline.address import NOT_PRIMARY
from bucketline.errors import BucketlineError
from config.settings import SettingsError
from models.runtimes import first_runtime
from worker.celery.canvas import Canvas
from worker.celery.courier import Courier
from worker.celery.events import Events
from worker.monitoring import server
from worker.node.engine import Engine
from worker.node.tracing import start_tracer
from worker.queue.store import Store

_UNUSED = "bucketline:unused"  # kombu adds any prefix
log = structlog.get_logger()


class IdleConsumer(kombu.Consumer):  # type: ignore[misc]
    """Keeps Celery's list of queues, and takes nothing from them."""

    def consume(self, no_ack: bool | None = None) -> None:
        """The engine does the consuming."""

    def declare(self) -> None:
        """The engine names a queue that Redis refuses. Here it would stop remote control."""
        for queue in self.queues:
            with suppress(ResponseError):
                queue.declare()


class Messaging(AMQP):  # type: ignore[misc]
    Consumer = IdleConsumer


class PrimaryWatch(bootsteps.StartStopStep):  # type: ignore[misc]
    """Remote control only listens, and so would stay on a primary that has become a replica."""

    requires = ("celery.worker.consumer.connection:Connection",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        self._write(consumer)  # so that this connection is as old as the listening one
        self._timer = consumer.timer.call_repeatedly(2, self._write, (consumer,))

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()

    shutdown = stop

    def _write(self, consumer: Any) -> None:
        try:
            consumer.connection.default_channel.client.delete(_UNUSED)
        except NOT_PRIMARY as error:
            for pool in (consumer.app.pool, consumer.app.producer_pool):  # replies and events
                pool.resize(pool.limit, reset=True)
            raise ConnectionError(error) from None  # on which Celery connects again
        except ResponseError:
            """The engine names what Redis refuses."""


class EngineStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)  # if it forks, it does so before our threads

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._thread: threading.Thread | None = None
        self._settings = worker.app.bucketline_settings
        try:
            self._runtime = first_runtime(self._settings.runtime)
        except BucketlineError as error:
            sys.exit(f"bucketline: {error}")

    def start(self, worker: Any) -> None:
        def wants_events() -> bool:
            dispatcher = worker.consumer.event_dispatcher
            if dispatcher is None:
                return bool(worker.task_events)
            return not dispatcher.groups or "task" in dispatcher.groups

        settings = self._settings
        self._loop = asyncio.new_event_loop()
        engine = self._loop.run_until_complete(self._make_engine(worker, wants_events))
        self._engine = worker.engine = engine
        if settings.metrics_port:
            try:
                server.serve(settings, engine)
            except SettingsError as error:
                log.error("node.failed", reason=str(error))
                raise SystemExit(1) from None
        signals.worker_shutting_down.connect(self._on_signal)
        sys.setswitchinterval(0.0005)  # so that a thread encoding a large job delays no batch
        gc.freeze()
        gc.set_threshold(200_000)  # jobs make many short-lived objects, and few cycles
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def _make_engine(self, worker: Any, wants_events: Callable[[], bool]) -> Engine:
        app, name, settings = worker.app, worker.hostname, self._settings
        app.courier = Courier(app)
        store = Store(settings, settings.address.connect_async())
        return Engine(
            name,
            settings,
            self._runtime,
            # `-Q`, `add_consumer` and `cancel_consumer` all change Celery's list.
            lambda: list(app.amqp.queues.consume_from),
            store,
            Canvas(app, name, store.outages),
            Events(app, name, wants_events),
            tracer=start_tracer(name),
        )

    def stop(self, worker: Any) -> None:
        self._stop(self._settings.drain_seconds, wait=True)

    def terminate(self, worker: Any) -> None:
        self._stop(0, wait=True)

    def _on_signal(self, how: str, **_: Any) -> None:
        """Celery's own loop can take a second or more to notice."""
        self._stop(self._settings.drain_seconds if how == "Warm" else 0, wait=False)

    def _stop(self, drain_seconds: float, wait: bool) -> None:
        if self._thread:
            self._loop.call_soon_threadsafe(self._engine.stop, drain_seconds)
            if wait:
                self._thread.join(drain_seconds + 5)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._engine.run())
        except BucketlineError as error:
            log.error("node.failed", reason=str(error))
            state.should_stop = 1
        except BaseException:
            log.exception("node.failed")
            state.should_stop = 1
