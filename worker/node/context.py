"""What the parts of a node share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from config.settings import Settings
from worker.node.budget import Budget
from worker.node.process import StartProcess
from worker.node.threads import Threads
from worker.node.tracing import Tracer

_SLICE_BYTES = 65_536


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Context:
    settings: Settings
    now: Callable[[], float]  # the event loop's clock
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]  # an error ends the node
    start_process: StartProcess
    encoders: Threads
    loaders: Threads
    on_room: Callable[[], None]  # a station may want more jobs
    on_news: Callable[[], None]  # the fleet should hear of a station's new state
    tracer: Tracer | None
    budget: Budget


async def until_set(event: asyncio.Event, seconds: float) -> None:
    """Wait for an event, for so long at most, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


async def in_slices[Sized: _HasSize](items: Iterable[Sized]) -> AsyncIterator[list[Sized]]:
    """Let the models' answers in after each few milliseconds' worth of messages."""
    left = _SLICE_BYTES
    part: list[Sized] = []
    for item in items:
        if left <= 0:
            yield part
            await asyncio.sleep(0)
            left, part = _SLICE_BYTES, []
        left -= item.size
        part.append(item)
    yield part
