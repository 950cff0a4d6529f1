"""Claiming from one queue, as fast as the node can start the jobs and no faster."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bucketline.address import SOCKET_SECONDS, Address
from bucketline.wire import queue_lists
from tasks import KINDS
from worker.node.lifecycle import Admission
from worker.queue.store import CLAIM_BYTES, Store

_FEWEST, _MOST = 2, 256
_QUICK, _SIFT_EVERY = 0.05, 0.1
_BLOCK_SECONDS = 2


class Intake:
    """`unwanted` gives the tasks whose stations have a backlog, or None to claim nothing at all."""

    def __init__(
        self,
        queue: str,
        address: Address,
        store: Store,
        admission: Admission,
        unwanted: Callable[[str], set[str] | None],
    ) -> None:
        self._wake = asyncio.Event()
        self._queue, self._store, self._admission, self._unwanted = (
            queue,
            store,
            admission,
            unwanted,
        )
        self._client = address.connect_async()
        self._empty = asyncio.Event()
        self._marks: dict[frozenset[str], list[bytes]] = {}
        self._stopped = False
        self._claimed_at, self._last_count = 0.0, 0

    def on_room(self) -> None:
        if not self._empty.is_set():
            self._wake.set()

    def stop(self) -> None:
        """A claim under way is still seen through."""
        self._stopped = True
        self._wake.set()

    async def run(self) -> None:
        watchers = [asyncio.create_task(self._watch(key)) for key in queue_lists(self._queue)]
        try:
            await self._claim_until_stopped()
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.wait(watchers)
            await self._client.aclose()

    async def _claim_until_stopped(self) -> None:
        next_sift, crowded = 0.0, set[str]()
        while not self._stopped:
            self._wake.clear()
            self._empty.clear()
            unwanted = self._unwanted(self._queue)
            crowded |= unwanted or set()
            if crowded and unwanted is not None and time.monotonic() > next_sift:
                await self._sift(frozenset(crowded))
                next_sift, crowded = time.monotonic() + _SIFT_EVERY, set()
            elif unwanted is None or unwanted:
                timer = asyncio.get_running_loop().call_later(_SIFT_EVERY, self._wake.set)
                await self._wake.wait()
                timer.cancel()
            elif await self._claim() and not self._stopped:
                self._wake.clear()  # room made meanwhile is no reason to look again
                self._empty.set()
                await self._wake.wait()

    async def _claim(self) -> bool:
        """Claim about what the node starts in a moment. Returns whether that emptied the queue."""
        was_quick = time.monotonic() - self._claimed_at < _QUICK
        count = min(
            max(self._last_count * 2 if was_quick else self._last_count // 2, _FEWEST), _MOST
        )
        self._claimed_at = time.monotonic()
        claimed = await self._store.claim(self._queue, count)
        self._last_count = len(claimed)
        await self._admission.receive(claimed)
        return len(claimed) < count and sum(job.size for job, _ in claimed) < CLAIM_BYTES

    async def _sift(self, crowded: frozenset[str]) -> None:
        """Take other kinds of job from behind a backlog that they would otherwise wait for."""
        if wanted := KINDS.keys() - crowded:
            marks = self._marks.setdefault(crowded, [b""] * len(queue_lists(self._queue)))
            await self._admission.receive(await self._store.claim(self._queue, 64, marks, wanted))

    async def _watch(self, key: str) -> None:
        while True:
            await self._empty.wait()
            await self._store.outages.outlast(partial(self._until_not_empty, key))
            self._empty.clear()
            self._wake.set()

    async def _until_not_empty(self, key: str) -> None:
        """Moving a list's last item to its own end blocks like a pop, and takes nothing.

        The reply is the message, which may be huge. It is skipped unparsed, up to an echo.
        """
        pool: Any = self._client.connection_pool
        end = secrets.token_hex(16).encode()
        connection = await pool.get_connection()
        try:
            commands = [("BLMOVE", key, key, "RIGHT", "RIGHT", _BLOCK_SECONDS), ("ECHO", end)]
            await connection.send_packed_command(connection.pack_commands(commands))
            tail, refused = b"", False
            while not tail.endswith(end + b"\r\n"):
                async with asyncio.timeout(_BLOCK_SECONDS + SOCKET_SECONDS):
                    chunk = await connection._reader.read(2**16)
                if not chunk:
                    raise ConnectionError("Redis closed the connection")
                refused = refused or (not tail and chunk.startswith(b"-"))
                tail = (tail + chunk)[-64:]
            if refused:  # as by a full Redis, or a former master: poll, on a new connection
                await connection.disconnect()
                await asyncio.sleep(0.2)
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        finally:
            await pool.release(connection)
