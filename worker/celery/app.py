"""The Celery app that `celery -A worker` finds."""

import logging
import os
import sys
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

from celery import Celery, signals
from celery.utils.log import mlevel
from celery.worker.consumer.mingle import Mingle
from kombu import Exchange, Queue

import worker.celery.control  # noqa: F401  (registers its commands)
from bucketline.address import SOCKET_SECONDS, Address
from bucketline.wire import CELERY_QUEUE, DEFAULT_QUEUE
from config.environment import CELERY_BACKEND, CELERY_BROKER
from config.logs import configure_logging
from config.settings import Settings, SettingsError, load_settings
from worker.celery.canvas import route_task, stamp_task
from worker.celery.courier import Writer
from worker.celery.registration import register_tasks
from worker.celery.steps import EngineStep, PrimaryWatch
from worker.queue.keys import Keys


class App(Celery):  # type: ignore[misc]
    courier: Any = None  # a running node's

    def producer_or_acquire(self, producer: Any = None) -> Any:
        if self.courier is None:
            return super().producer_or_acquire(producer)
        return nullcontext(producer or self.courier)


def create_app(settings: Settings) -> Any:
    app = App(
        "bucketline", backend="worker.celery.backend:Backend", amqp="worker.celery.steps:Messaging"
    )
    address, layout = settings.address, settings.layout
    app.bucketline_settings, app.keys = settings, Keys(layout)
    app.writer = Writer(address, app.keys)
    app.result_writer = Writer(address.in_database(layout.result_db), app.keys)
    app.conf.update(
        _broker(address, settings.transport_options),
        accept_content=["json"],
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        result_expires=settings.result_ttl_seconds,
        result_backend_thread_safe=False,
        result_backend_transport_options=settings.result_transport_options,
        result_extended=settings.result_extended,
        task_track_started=settings.track_started,
        task_queues=[Queue(name, Exchange(name), name) for name in (DEFAULT_QUEUE, CELERY_QUEUE)],
        task_routes=[route_task],
        worker_pool="solo",  # no job passes through the pool, so it should start nothing
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_detect_quorum_queues=False,
    )
    app.steps["worker"].add(EngineStep)
    app.steps["consumer"].add(PrimaryWatch)
    signals.before_task_publish.connect(stamp_task)
    register_tasks(app, settings)
    return app


def _broker(address: Address, transport_options: dict[str, Any]) -> dict[str, Any]:
    """kombu's connection carries remote control, events and the next steps of chains."""
    user, password = (
        quote(address.options.get(part, ""), safe="") for part in ("username", "password")
    )
    options = transport_options | {
        "socket_timeout": SOCKET_SECONDS,
        "socket_connect_timeout": SOCKET_SECONDS,
        "socket_keepalive": True,
        # kombu sweeps these keys on connecting. Under their usual names they are other apps'.
        "unacked_key": "bucketline:kombu:unacked",
        "unacked_index_key": "bucketline:kombu:unacked_index",
        "unacked_mutex_key": "bucketline:kombu:unacked_mutex",
    }
    if address.scheme == "sentinel":
        options |= {
            "master_name": address.options["master_name"],
            "sentinel_kwargs": address.sentinel,
        }
    url = address.url(f"{user}:{password}@" if user or password else "")
    if address.scheme == "unix":
        url = url.replace("unix", "redis+socket", 1).replace("?db=", "?virtual_host=")
    return {
        "broker_url": url,
        "broker_use_ssl": address.tls,
        "broker_transport_options": options,
    }


def _take_celerys_urls(settings: Settings) -> None:
    """Celery prefers these to the app's settings, and would listen where the engine does not."""
    broker = settings.address
    results = broker.in_database(settings.layout.result_db)
    for variable, flag, setting, ours in (
        (CELERY_BROKER, "--broker", "REDIS_URL", broker),
        (CELERY_BACKEND, "--result-backend", "RESULT_URL", results),
    ):
        if not (url := os.environ.pop(variable, None)):
            continue
        try:
            theirs = Address.parse(url)
        except ValueError as error:
            raise SettingsError(f"{flag} or {variable}: {error}") from None
        if (theirs.server, theirs.db) != (ours.server, ours.db):
            raise SettingsError(
                f"{flag} or {variable} names another Redis than BUCKETLINE_{setting} ({ours}). "
                "They must agree, and results must be on the broker's server."
            )


@signals.celeryd_init.connect  # type: ignore[untyped-decorator]
def _before_start(instance: Any, options: dict[str, Any], **_: Any) -> None:
    instance.quiet = instance.quiet or not sys.stdout.isatty()  # the banner is not JSON
    # Mingling asks other nodes what was revoked, and takes a second. The engine asks Redis.
    Mingle.compatible_transports = set()
    level = mlevel(options.get("loglevel") or logging.WARNING)
    if level == logging.WARNING:  # Celery's default, which cannot be told from a choice
        level = instance.app.bucketline_settings.log_level
    configure_logging(level, options.get("logfile"))


@signals.setup_logging.connect  # type: ignore[untyped-decorator]
def _keep_our_logging(**_: Any) -> None:
    """Celery leaves logging alone if this signal has a receiver."""


try:
    _settings = load_settings()
    _take_celerys_urls(_settings)
    app = create_app(_settings)
except SettingsError as error:
    sys.exit(f"bucketline: {error}")
