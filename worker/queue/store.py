"""This node's side of Redis: what it holds, and the scripts that change that."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from bucketline.errors import BucketlineError
from bucketline.wire import queue_lists
from config.settings import Settings
from worker.node.job import Job
from worker.queue import keys
from worker.queue.outages import Outages

CLAIM_BYTES = 2**20


class Store:
    """Every call waits for Redis for as long as it takes, and is safe to send twice."""

    def __init__(self, settings: Settings) -> None:
        self.node = uuid.uuid4().hex[:16]
        self.held: dict[bytes, Job] = {}
        self.outages = Outages()
        self.client = settings.address.connect_async()
        self._settings = settings
        self._lease_ms = round(settings.lease_seconds * 1000)
        self._scripts = {
            name: self.client.register_script(keys.script(name))
            for name in ("claim", "admit", "settle", "renew", "release")
        }
        self._claims = itertools.count()
        self._claiming = asyncio.Lock()  # while a claim is under way, `held` is behind Redis

    async def require_format(self) -> None:
        found = await self.outages.outlast(lambda: self.client.get(keys.FORMAT))
        if found not in (None, b"%d" % keys.FORMAT_VERSION):
            raise BucketlineError(
                f"{keys.FORMAT} is {found!r}, not {keys.FORMAT_VERSION}: upgrade this node"
            )

    async def claim(
        self, queue: str, count: int, marks: list[bytes] | None = None, tasks: Iterable[str] = ()
    ) -> list[tuple[Job, bytes]]:
        """The oldest messages of a queue. With `marks`, only `tasks`, from among the newest.

        The marks say how far each list has been looked through, and are updated.
        """
        sift = [*marks, *(f'"{task}"' for task in tasks)] if marks else []
        sizes = (count, CLAIM_BYTES, self._settings.max_message_bytes)
        async with self._claiming:
            number = f"{next(self._claims):012}"
            new_marks, flat = await self._call(
                "claim", [self._lease_ms, number, *sizes, *sift], queue_lists(queue)
            )
            if marks:
                marks[:] = new_marks
            claimed, now, fields = [], time.monotonic(), iter(flat)
            for tag, raw, size, history in zip(fields, fields, fields, fields, strict=True):
                job = self.held[tag] = Job(tag, size, now)
                if history:
                    job.deaths, job.strikes, job.life = map(int, history.split())
                claimed.append((job, raw))
        return claimed

    async def admit(self, jobs: Sequence[Job]) -> dict[int, bytes]:
        """By position, why some of the jobs are not to be computed now."""
        pairs = [part for job in jobs for part in (job.message.id, job.tag)]
        return dict(await self._call("admit", pairs))

    async def settle(self, settled: Sequence[tuple[Job, bytes, bytes]]) -> None:
        """Store each job's result and dead letter, where it has them, and ack it."""
        fields = [
            part for job, result, why in settled for part in (job.tag, job.message.id, result, why)
        ]
        await self._call("settle", [self._settings.result_ttl_seconds, *fields])
        for job, _, _ in settled:
            del self.held[job.tag]

    async def renew(self, queues: list[str], report: bytes, trial: bytes) -> tuple[int, int]:
        """How many nodes are alive, and how many jobs of dead ones went back to their queues."""

        def call() -> Any:
            # An outage ends every node's lease. Give the others time to come back and renew.
            steady = time.monotonic() - self.outages.last > self._settings.lease_seconds / 3
            return self._scripts["renew"](
                queues, [self.node, self._lease_ms, report, trial, int(steady)]
            )

        nodes, returned = await self.outages.outlast(call)
        return nodes, returned

    async def release(self, jobs: Iterable[Job] = ()) -> None:
        """Hand these jobs back, and any that a claim took when its reply was lost."""
        for job in jobs:
            job.state = "done"
            del self.held[job.tag]
        async with self._claiming:
            known = set(self.held)
            tags = await self.outages.outlast(lambda: self.client.hkeys(keys.HELD + self.node))
            if unknown := [tag for tag in tags if tag not in known]:
                await self._call("release", unknown)

    async def leave(self) -> None:
        """Hand back everything, and end the lease."""
        await self._call("release", [])

    async def _call(self, script: str, arguments: list[Any], lists: Sequence[str] = ()) -> Any:
        return await self.outages.outlast(
            lambda: self._scripts[script](lists, [self.node, *arguments])
        )
