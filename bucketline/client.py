"""`Client` and `AsyncClient`. Each only drives the steps in `exchange`."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Self, TypeAlias, TypeVar, Unpack

import redis

from bucketline import exchange
from bucketline.address import DEFAULT_URL, Address
from bucketline.exchange import Finished, Item, Options, Sent, Steps, Take
from bucketline.jobs import Job, Limits
from bucketline.methods import Methods
from bucketline.results import Classification, Prompt, Ranking
from bucketline.wire import DEFAULT_QUEUE

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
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

    def result(self, timeout: float | None = None) -> T:
        """Wait for the typed result. Raises the job's error, or `ResultTimeout`."""
        result: T = self.wait(timeout).result()
        return result

    def wait(self, timeout: float | None = None) -> Finished:
        """Wait for the job to end, however it does."""
        seconds = self.timeout if timeout is None else timeout
        steps = exchange.wait(Sent(self.id, self.task, self._expires), seconds)
        return next(self._client._drive(steps))


@dataclass(frozen=True)
class AsyncHandle(Generic[T]):
    """As `Handle`."""

    id: str
    task: str
    timeout: float | None
    _client: "AsyncClient" = field(repr=False)
    _expires: float = field(default=math.inf, repr=False)

    async def result(self, timeout: float | None = None) -> T:
        result: T = (await self.wait(timeout)).result()
        return result

    async def wait(self, timeout: float | None = None) -> Finished:
        seconds = self.timeout if timeout is None else timeout
        steps = exchange.wait(Sent(self.id, self.task, self._expires), seconds)
        [finished] = [each async for each in self._client._drive(steps)]
        return finished


class _Defaults:
    def __init__(
        self, url: str | None, queue: str, timeout: float | None, limits: Limits | None
    ) -> None:
        self.address = Address.parse(url or os.environ.get("BUCKETLINE_REDIS_URL") or DEFAULT_URL)
        self.limits = limits
        self._options: Options = {"queue": queue, "timeout": timeout}

    def under(self, options: Options) -> Options:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(f"unknown option {min(unknown)!r}")
        return self._options | options


class Client(Methods[Classification, Ranking, Prompt, list[Prompt]]):
    """Sends jobs and waits for their results. Threads may share one.

    `client.rerank(...)` returns the result, and `client.submit.rerank(...)` a handle. Jobs are
    checked against `limits` before they are sent; None leaves that to the nodes.
    """

    submit: Methods[Handle[Classification], Handle[Ranking], Handle[Prompt], Handle[list[Prompt]]]

    def __init__(
        self,
        url: str | None = None,
        *,
        queue: str = DEFAULT_QUEUE,
        timeout: float | None = 300,
        limits: Limits | None = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(lambda job, **options: self.send(job, **options).result())
        self.submit = Methods(self.send)
        self._defaults = _Defaults(url, queue, timeout, limits)
        self._redis = self._defaults.address.connect()

    def send(self, job: Job, **options: Unpack[Options]) -> Handle[Any]:
        options = self._defaults.under(options)
        sent, command = exchange.push_one(job, options, self._defaults.limits)
        self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        return Handle(sent.id, sent.task, options["timeout"], self, sent.expires)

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
        steps = exchange.stream(
            self._defaults.under(options), self._defaults.limits, window, on_wait
        )
        return self._drive(steps, jobs)

    def close(self) -> None:
        self._redis.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drive(self, steps: Steps[None], jobs: Iterable[Item] = ()) -> Iterator[Finished]:
        source, reply = iter(jobs), None
        while (step := exchange.resume(steps, reply)) is not None:
            reply = None
            if isinstance(step, Finished):
                yield step
            elif isinstance(step, Take):
                reply = list(islice(source, step.most))
            elif isinstance(step, tuple):
                try:
                    reply = self._redis.execute_command(*step)  # type: ignore[no-untyped-call]
                except redis.RedisError as error:
                    reply = error  # type: ignore[assignment]
            else:
                time.sleep(step)


class AsyncClient(
    Methods[Later[Classification], Later[Ranking], Later[Prompt], Later[list[Prompt]]]
):
    """As `Client`, for one asyncio event loop."""

    submit: Methods[
        Later[AsyncHandle[Classification]],
        Later[AsyncHandle[Ranking]],
        Later[AsyncHandle[Prompt]],
        Later[AsyncHandle[list[Prompt]]],
    ]

    def __init__(
        self,
        url: str | None = None,
        *,
        queue: str = DEFAULT_QUEUE,
        timeout: float | None = 300,
        limits: Limits | None = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(self._run)
        self.submit = Methods(self.send)
        self._defaults = _Defaults(url, queue, timeout, limits)
        self._redis = self._defaults.address.connect_async()

    async def send(self, job: Job, **options: Unpack[Options]) -> AsyncHandle[Any]:
        options = self._defaults.under(options)
        sent, command = exchange.push_one(job, options, self._defaults.limits)
        await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        return AsyncHandle(sent.id, sent.task, options["timeout"], self, sent.expires)

    def stream(
        self,
        jobs: Iterable[Item] | AsyncIterable[Item],
        *,
        window: int = WINDOW,
        on_wait: Callable[[], None] | None = None,
        **options: Unpack[Options],
    ) -> AsyncIterator[Finished]:
        steps = exchange.stream(
            self._defaults.under(options), self._defaults.limits, window, on_wait
        )
        return self._drive(steps, jobs)

    async def close(self) -> None:
        await self._redis.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, job: Job, **options: Unpack[Options]) -> Any:
        return await (await self.send(job, **options)).result()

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
                    reply = await self._redis.execute_command(*step)  # type: ignore[no-untyped-call]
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
