"""`Client` and `AsyncClient`. Each only drives the steps in `exchange`."""

import asyncio
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import EllipsisType
from typing import Any, Generic, TypeAlias, TypeVar

import redis
from typing_extensions import Self, Unpack

from bucketline import exchange
from bucketline.address import DEFAULT_URL, Address
from bucketline.exchange import AtResults, Bulk, Finished, Item, Request, Sent, Steps, Take, Watch
from bucketline.jobs import Job, Limits
from bucketline.layout import Layout, TransportOptions
from bucketline.methods import Methods
from bucketline.multiplexer import Multiplexer
from bucketline.options import Delivery, Options, Seconds, seconds
from bucketline.results import Classification, Prompt, Ranking
from bucketline.wire import DEFAULT_QUEUE

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
Timeout: TypeAlias = Seconds | EllipsisType | None  # left out, it is the one the job was sent with
DEFAULT_LIMITS = Limits()
WINDOW = 1024


@dataclass(frozen=True)
class Handle(Generic[T]):
    """A job that was sent."""

    id: str
    task: str
    timeout: float | None
    _client: "Client" = field(repr=False)
    _expires: float = field(default=math.inf, repr=False)

    def result(self, timeout: Timeout = ...) -> T:
        """Wait for the typed result. Raises the job's error, or `ResultTimeout`."""
        result: T = self.wait(timeout).result()
        return result

    def wait(self, timeout: Timeout = ...) -> Finished:
        """Wait for the job to end, however it does. With None, wait for ever."""
        return next(self._client._drive(_waiting(self, timeout)))

    def cancel(self) -> bool:
        """End the job as `JobRevoked`. Returns False if it has already succeeded or failed."""
        return bool(self._client._execute(exchange.cancel(self._client._layout, self.id)))

    def forget(self) -> None:
        """Delete the job's stored result, to free Redis's memory before it expires."""
        self._client._execute(exchange.forget(self._client._layout, self.id))


@dataclass(frozen=True)
class AsyncHandle(Generic[T]):
    """As `Handle`."""

    id: str
    task: str
    timeout: float | None
    _client: "AsyncClient" = field(repr=False)
    _expires: float = field(default=math.inf, repr=False)

    async def result(self, timeout: Timeout = ...) -> T:
        result: T = (await self.wait(timeout)).result()
        return result

    async def wait(self, timeout: Timeout = ...) -> Finished:
        [finished] = [each async for each in self._client._drive(_waiting(self, timeout))]
        return finished

    async def cancel(self) -> bool:
        return bool(await self._client._execute(exchange.cancel(self._client._layout, self.id)))

    async def forget(self) -> None:
        await self._client._execute(exchange.forget(self._client._layout, self.id))


def _waiting(handle: Handle[Any] | AsyncHandle[Any], timeout: Timeout) -> Steps[None]:
    limit = handle.timeout if timeout is ... else seconds(timeout, "timeout")
    sent = Sent(handle.id, handle.task, handle._expires)
    return exchange.wait(handle._client._layout, sent, limit)


class _Configured(ABC):
    """What both clients are given. It is all that a pickle holds: a copy connects for itself."""

    def __init__(
        self,
        url: str | None = None,
        *,
        queue: str = DEFAULT_QUEUE,
        timeout: Seconds | None = 300,
        limits: Limits | None = DEFAULT_LIMITS,
        result_url: str | None = None,
        transport_options: TransportOptions | None = None,
        result_transport_options: TransportOptions | None = None,
    ) -> None:
        address = Address.parse(_given(url or None, "REDIS_URL", DEFAULT_URL))
        layout = Layout.of(
            address,
            _given(result_url, "RESULT_URL", None),
            _given(transport_options, "TRANSPORT_OPTIONS", {}),
            _given(result_transport_options, "RESULT_TRANSPORT_OPTIONS", {}),
        )
        self.__setstate__((address, layout, limits, {"queue": queue, "timeout": timeout}))

    def __getstate__(self) -> tuple[Address, Layout, Limits | None, Options]:
        return self._address, self._layout, self._limits, self._options

    def __setstate__(self, state: tuple[Address, Layout, Limits | None, Options]) -> None:
        self._address, self._layout, self._limits, self._options = state
        is_apart = self._layout.result_db != self._layout.db
        self._open(self._address.in_database(self._layout.result_db) if is_apart else None)

    @abstractmethod
    def _open(self, results: Address | None) -> None:
        """Make what is not pickled. `results` is None if they are in the broker's database."""

    def _pushing(self, job: Job, options: Options) -> tuple[Sent, Bulk, float | None]:
        delivery = Delivery.of(self._options | options)
        return *exchange.push_one(self._layout, job, delivery, self._limits), delivery.timeout

    def _streaming(
        self, window: int, on_wait: Callable[[], None] | None, options: Options
    ) -> Steps[None]:
        delivery = Delivery.of(self._options | options)
        return exchange.stream(self._layout, delivery, self._limits, window, on_wait)


def _given(value: Any, variable: str, default: Any) -> Any:
    return (os.environ.get(f"BUCKETLINE_{variable}") or default) if value is None else value


class Client(_Configured, Methods[Classification, Ranking, Prompt, list[Prompt]]):
    """Sends jobs and waits for their results. Threads may share one, and it can be pickled.

    `client.rerank(...)` returns the result, and `client.submit.rerank(...)` a handle. Jobs are
    checked against `limits` before they are sent; None leaves that to the nodes. The URLs and
    transport options default to the `BUCKETLINE_` variables that nodes read.
    """

    submit: Methods[Handle[Classification], Handle[Ranking], Handle[Prompt], Handle[list[Prompt]]]

    def _open(self, results: Address | None) -> None:
        Methods.__init__(self, self._run)
        self.submit = Methods(self.send)
        self._broker: Any = self._address.connect()
        self._results: Any = results.connect() if results else self._broker

    def send(self, job: Job, **options: Unpack[Options]) -> Handle[Any]:
        sent, command, timeout = self._pushing(job, options)
        self._execute(command)
        return Handle(sent.id, sent.task, timeout, self, sent.expires)

    def stream(
        self,
        jobs: Iterable[Item],
        *,
        window: int = WINDOW,
        on_wait: Callable[[], None] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Finished]:
        """Run any number of jobs, `window` at a time, and yield their ends in order.

        A job that fails, or is invalid, ends with its error and the others go on. `timeout` is
        the longest wait for the next result, and `on_wait` is called now and then during it.
        """
        return self._drive(self._streaming(window, on_wait, options), jobs)

    def close(self) -> None:
        self._broker.close()
        self._results.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, job: Job, **options: Unpack[Options]) -> Any:
        return self.send(job, **options).result()

    def _execute(self, step: Request) -> Any:
        if isinstance(step, Watch):
            return self._results.get(step.key)
        if isinstance(step, AtResults):
            return self._results.execute_command(*step.command)
        if isinstance(step, Bulk):
            return self._broker.execute_command(*step.head, *step.items)
        return self._broker.execute_command(*step)

    def _drive(self, steps: Steps[None], jobs: Iterable[Item] = ()) -> Iterator[Finished]:
        source = iter(jobs)
        reply: Any = None
        while (step := exchange.resume(steps, reply)) is not None:
            reply = None
            if isinstance(step, Finished):
                yield step
            elif isinstance(step, Take):
                reply = list(islice(source, step.most))
            elif isinstance(step, tuple):
                try:
                    reply = self._execute(step)
                except redis.RedisError as error:
                    reply = error
            else:
                time.sleep(step)


class AsyncClient(
    _Configured, Methods[Later[Classification], Later[Ranking], Later[Prompt], Later[list[Prompt]]]
):
    """As `Client`, for one asyncio event loop. Its calls share one connection to a database."""

    submit: Methods[
        Later[AsyncHandle[Classification]],
        Later[AsyncHandle[Ranking]],
        Later[AsyncHandle[Prompt]],
        Later[AsyncHandle[list[Prompt]]],
    ]

    def _open(self, results: Address | None) -> None:
        Methods.__init__(self, self._run)
        self.submit = Methods(self.send)
        self._broker = Multiplexer(self._address.connect_async())
        self._results = Multiplexer(results.connect_async()) if results else self._broker

    async def send(self, job: Job, **options: Unpack[Options]) -> AsyncHandle[Any]:
        sent, command, timeout = self._pushing(job, options)
        await self._execute(command)
        return AsyncHandle(sent.id, sent.task, timeout, self, sent.expires)

    def stream(
        self,
        jobs: Iterable[Item] | AsyncIterable[Item],
        *,
        window: int = WINDOW,
        on_wait: Callable[[], None] | None = None,
        **options: Unpack[Options],
    ) -> AsyncIterator[Finished]:
        return self._drive(self._streaming(window, on_wait, options), jobs)

    async def close(self) -> None:
        await self._broker.close()
        await self._results.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, job: Job, **options: Unpack[Options]) -> Any:
        return await (await self.send(job, **options)).result()

    def _execute(self, step: Request) -> asyncio.Future[Any]:
        if isinstance(step, Watch):
            return self._results.watch(step)
        if isinstance(step, AtResults):
            return self._results.execute(step.command)
        return self._broker.execute(step)

    async def _drive(
        self, steps: Steps[None], jobs: Iterable[Item] | AsyncIterable[Item] = ()
    ) -> AsyncIterator[Finished]:
        source = aiter(jobs) if isinstance(jobs, AsyncIterable) else iter(jobs)
        reply: Any = None
        while (step := exchange.resume(steps, reply)) is not None:
            reply = None
            if isinstance(step, Finished):
                yield step
            elif isinstance(step, Take):
                reply = await _take(source, step.most)
            elif isinstance(step, tuple):
                try:
                    reply = await self._execute(step)
                except redis.RedisError as error:
                    reply = error
            else:
                await asyncio.sleep(step)


async def _take(source: Iterator[Item] | AsyncIterator[Item], most: int) -> list[Item]:
    if isinstance(source, Iterator):
        return list(islice(source, most))
    items = []
    async for item in source:
        items.append(item)
        if len(items) == most:
            break
    return items
