"""Any number of coroutines on one connection: what they ask meanwhile shares a round trip."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import redis.asyncio

from bucketline import wire
from bucketline.address import NOT_PRIMARY
from bucketline.exchange import Bulk, Command, Watch, poll_pause, shortest_pause

_MOST_AT_ONCE = 1024  # commands in a trip, or keys in a read
_MOST_BYTES = 4 * 2**20  # past this, a trip takes no further command
Reply = asyncio.Future[Any]


@dataclass(slots=True, eq=False)
class _Watcher:
    watch: Watch
    reply: Reply
    due: float


class Multiplexer:
    """Its two tasks run only while there is something to send or to watch."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._redis: Any = client
        self._unsent: deque[tuple[Command | Bulk, Reply]] = deque()
        self._watchers: list[_Watcher] = []
        self._sending: asyncio.Task[None] | None = None
        self._polling: asyncio.Task[None] | None = None
        self._nap: Reply | None = None
        self._next_poll = 0.0

    def execute(self, command: Command | Bulk) -> Reply:
        reply = asyncio.get_running_loop().create_future()
        self._unsent.append((command, reply))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send())
        return reply

    def watch(self, watch: Watch) -> Reply:
        loop = asyncio.get_running_loop()
        self._watchers.append(_Watcher(watch, reply := loop.create_future(), 0))
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        elif self._nap and self._next_poll > time.monotonic() + (soon := self._least_pause()):
            self._next_poll = 0
            loop.call_later(soon, _answer, self._nap, None)
        return reply

    async def close(self) -> None:
        """Calls that are still waiting raise `RuntimeError`."""
        if tasks := [task for task in (self._polling, self._sending) if task and not task.done()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        waiting = [reply for _, reply in self._unsent] + [each.reply for each in self._watchers]
        self._unsent.clear()
        self._watchers = []
        _abandon(waiting)
        await self._redis.aclose()

    async def _send(self) -> None:
        while trip := self._next_trip():
            try:
                answers = await self._ask([command for command, _ in trip])
            except asyncio.CancelledError:
                _abandon([reply for _, replies in trip for reply in replies])
                raise
            except Exception as error:
                answers = [error] * len(trip)
            for (_, replies), answer in zip(trip, answers, strict=True):
                for reply in replies:
                    _answer(reply, answer)

    def _next_trip(self) -> list[tuple[list[Any], list[Reply]]]:
        """Bulk commands with one head become one, which costs redis-py and Redis far less."""
        trip: dict[object, tuple[list[Any], list[Reply]]] = {}
        count = size = 0
        while self._unsent and count < _MOST_AT_ONCE and size < _MOST_BYTES:
            command, reply = self._unsent.popleft()
            if reply.done():  # its caller has left
                continue
            count += 1
            if isinstance(command, Bulk):
                parts, replies = trip.setdefault(command.head, (list(command.head), []))
                parts += command.items
                replies.append(reply)
                size += sum(map(len, command.items))
            else:
                trip[reply] = list(command), [reply]
        return list(trip.values())

    async def _ask(self, commands: Sequence[list[Any]]) -> list[Any]:
        if len(commands) == 1:
            return [await self._redis.execute_command(*commands[0])]
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        answers: list[Any] = await pipeline.execute(raise_on_error=False)
        for position, answer in enumerate(answers):
            if isinstance(answer, NOT_PRIMARY):  # only a lone command connects again for that
                answers[position] = await self._redis.execute_command(*commands[position])
        return answers

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        while self._watchers:
            now = time.monotonic()
            due = [each for each in self._watchers if each.due <= now]
            for start in range(0, len(due), _MOST_AT_ONCE):
                await self._look(due[start : start + _MOST_AT_ONCE])
            self._watchers = [each for each in self._watchers if not each.reply.done()]
            if self._watchers:
                now, soonest = time.monotonic(), min([each.due for each in self._watchers])
                self._next_poll = max(soonest, now + self._least_pause())
                self._nap = loop.create_future()
                timer = loop.call_later(self._next_poll - now, _answer, self._nap, None)
                await self._nap
                timer.cancel()

    def _least_pause(self) -> float:
        return shortest_pause(len(self._watchers))

    async def _look(self, watchers: list[_Watcher]) -> None:
        try:
            found = await self.execute(("MGET", *[each.watch.key for each in watchers]))
        except Exception as error:
            for each in watchers:
                _answer(each.reply, error)
            return
        now = time.monotonic()
        for each, stored in zip(watchers, found, strict=True):
            _, since, until = each.watch
            if now >= until or (stored and not stored.startswith(wire.STARTED_BEGINS)):
                _answer(each.reply, stored)
            else:
                each.due = min(now + poll_pause(now - since), until)


def _answer(reply: Reply, answer: Any) -> None:
    if reply.done():
        return
    if isinstance(answer, Exception):
        reply.set_exception(answer)
    else:
        reply.set_result(answer)


def _abandon(replies: Sequence[Reply]) -> None:
    for reply in replies:
        _answer(reply, RuntimeError("the client was closed"))
