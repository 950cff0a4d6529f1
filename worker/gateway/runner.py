"""Runs requests' jobs, and leaves neither an unwanted job nor a result that was read in Redis."""

import asyncio
from collections.abc import Awaitable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import redis

from bucketline import AsyncClient, AsyncHandle, BucketlineError, Finished
from bucketline.jobs import Job
from bucketline.options import Options

_TIDY_SECONDS = 5


class Runner:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._tidying: set[asyncio.Task[None]] = set()

    async def run(self, jobs: Sequence[Job], options: Options) -> list[Finished]:
        """Raises the first error. That, or being cancelled, cancels the other jobs."""
        if len(jobs) == 1:
            return [await self._run_one(jobs[0], options)]
        tasks = [asyncio.create_task(self._run_one(job, options)) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def close(self) -> None:
        await asyncio.gather(*self._tidying)
        await self._client.close()

    async def _run_one(self, job: Job, options: Options) -> Finished:
        # Shielded: a job that is on its way to Redis can be cancelled only once it has a handle.
        sending = asyncio.create_task(self._client.send(job, **options))
        try:
            handle = await asyncio.shield(sending)
            finished = await handle.wait()
        except BaseException:
            self._tidy(_cancel(sending))
            raise
        self._tidy(handle.forget())
        if finished.error:
            raise finished.error
        return finished

    def _tidy(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(_if_possible(work))
        self._tidying.add(task)
        task.add_done_callback(self._tidying.remove)


async def _cancel(sending: Awaitable[AsyncHandle[Any]]) -> None:
    await (await sending).cancel()


async def _if_possible(work: Awaitable[object]) -> None:
    """Jobs and results both expire, so tidying need not succeed."""
    with suppress(redis.RedisError, BucketlineError, TimeoutError):
        async with asyncio.timeout(_TIDY_SECONDS):
            await work
