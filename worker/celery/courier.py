"""How what Celery sends from a node reaches Redis, even a full one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import kombu
import redis
from kombu.transport import virtual
from kombu.utils.json import dumps

from bucketline.address import Address
from bucketline.layout import Layout
from worker.queue.keys import Keys

_ANY_COMMAND = "return redis.call((unpack or table.unpack)(ARGV))"
_GROWING = ("SET", "INCRBY", "LPUSH")  # the commands that Celery sends, and a full Redis refuses
_collected: ContextVar[list[tuple[str, bytes]] | None] = ContextVar("collected", default=None)


class NeedsRedis(Exception):
    """A message cannot be collected, because only Redis knows where its exchange leads."""


class Writer(redis.Redis):
    """Waits out outages, and writes past `maxmemory`.

    Celery takes either trouble for a failure of the job's chain or chord.
    """

    def __init__(self, address: Address, keys: Keys) -> None:
        super().__init__(connection_pool=address.connect(patient=True).connection_pool)
        self._keys = keys

    def execute_command(self, *args: Any, **options: Any) -> Any:
        if args[0] in _GROWING:
            return self.eval(self._keys.writing(_ANY_COMMAND), 0, *args)
        return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]

    def pipeline(self, transaction: Any = False, shard_hint: Any = None) -> Any:
        """A full Redis refuses even reads inside MULTI, where Celery puts a chord's one read."""
        return super().pipeline(transaction, shard_hint)

    def register_script(self, script: Any) -> Any:
        return super().register_script(self._keys.writing(script))


@contextmanager
def collect() -> Iterator[list[tuple[str, bytes]]]:
    """Tasks sent meanwhile do not leave. They are listed, each with its list's key."""
    sends: list[tuple[str, bytes]] = []
    token = _collected.set(sends)
    try:
        yield sends
    finally:
        _collected.reset(token)


class _Channel(virtual.Channel):  # type: ignore[misc]
    """kombu builds the message, and a transport's `_put` is given it."""

    writer: redis.Redis
    layout: Layout

    def _put(self, queue: str, message: dict[str, Any], **_: Any) -> None:
        key = self.layout.list_for(queue, self._get_message_priority(message, reverse=False))
        if (sends := _collected.get()) is None:
            self.writer.lpush(key, dumps(message))
        else:
            sends.append((key, dumps(message).encode()))


class Courier(kombu.Producer):  # type: ignore[misc]
    """A producer with no connection of its own, which any thread may use."""

    def __init__(self, app: Any) -> None:
        channel = _Channel(kombu.Connection("memory://").transport)
        channel.writer, channel.layout = app.writer, app.keys.layout
        super().__init__(channel, auto_declare=False)
        self._app = app

    def publish(self, body: Any, exchange: Any = None, **options: Any) -> Any:
        if not exchange:
            return super().publish(body, exchange="", **options | {"declare": [], "retry": False})
        if _collected.get() is not None:
            raise NeedsRedis
        with self._app.producer_pool.acquire(block=True) as producer:
            return producer.publish(body, exchange=exchange, **options)
