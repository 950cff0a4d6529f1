"""Finding the job that kills a whole worker, without blaming one that was merely there.

A job that was held by two nodes as they died is a suspect. It runs with the node to itself, and a
note in Redis says so. Only if the node dies then does the job get a strike.

A node that is being killed for other reasons could die during a trial too. So after a strike, the
next trial waits until a node has lived twice as long as the one that died, which such a node does
not.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog

from tasks import KINDS
from worker.node.context import Context
from worker.node.job import Job

SUSPECT_DEATHS = 2
MOST_STRIKES = 3
_LONGEST_WAIT_LEASES = 20
_LONGEST_TRIAL = 120  # seconds; a guest may be waiting for another job
_POLL_SECONDS = 0.005
log = structlog.get_logger()


class Trials:
    def __init__(
        self, context: Context, renew: Callable[[], Awaitable[None]], is_busy: Callable[[], bool]
    ) -> None:
        self._context, self._renew, self._is_busy = context, renew, is_busy
        self._born = context.now()
        self._due = 0
        self._watched: Job | None = None
        self._watching = asyncio.Lock()

    @property
    def in_session(self) -> bool:
        """Nothing is claimed, and only suspects start."""
        return self._due > 0

    def suspects(self, job: Job) -> bool:
        """A `map` over our jobs only waits for them, and could not while it had the node alone."""
        return job.deaths >= SUSPECT_DEATHS and job.message.mapped_task not in KINDS

    def note(self) -> bytes:
        """What a renewal of the lease writes."""
        return b"%d %s" % (self._uptime() + 1, self._watched.tag) if self._watched else b""

    @asynccontextmanager
    async def watch(self, job: Job) -> AsyncIterator[None]:
        """If the node dies meanwhile, the job gets a strike."""
        async with self._watching:
            self._watched = job
            try:
                await self._renew()
                yield
            finally:
                self._watched = None
            await self._renew()

    async def run_alone(self, job: Job, start: Callable[[], None]) -> None:
        """The job may be interrupted at any time."""
        longest_wait = _LONGEST_WAIT_LEASES * self._context.settings.lease_seconds
        await asyncio.sleep(min(2 * job.life, longest_wait) - self._uptime())
        if not job.is_open:
            return
        self._due += 1
        while job.is_open and self._is_busy():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        async with self.watch(job):
            if job.is_open:
                log.info("job.on_trial", id=job.message.id, deaths=job.deaths, strikes=job.strikes)
                start()
            ends = self._context.now() + _LONGEST_TRIAL
            while job.is_open and self._context.now() < ends:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        self._due -= 1

    def _uptime(self) -> float:
        return self._context.now() - self._born
