"""The station of a guest: one of Celery's built-in tasks, or one added with `--include`."""

import asyncio
from collections.abc import Sequence

import structlog

from worker.celery.canvas import Canvas
from worker.celery.messages import Unreadable
from worker.node.context import Context
from worker.node.job import Ending, Job, for_each
from worker.node.outcomes import Outcome
from worker.node.stations.base import Load, Station
from worker.node.threads import Threads

log = structlog.get_logger()


class GuestStation(Station):
    capacity = 4  # threads

    def __init__(self, context: Context, task: str, canvas: Canvas) -> None:
        super().__init__(context, "task", task, task)
        self.state, self._canvas = Load.READY, canvas
        self._threads = Threads(task, 256)
        self._tracing: set[Job] = set()

    async def load(self) -> None:
        """Celery has imported the task."""

    def reserve(self, job: Job) -> bool:
        if has_room := self.room(job.line) > 0:
            self.weigh(job, 1)
        return has_room

    def release(self, job: Job) -> None:
        """A thread cannot be stopped, so an interrupted job keeps its room until it returns."""
        if job not in self._tracing:
            super().release(job)

    def start(self, jobs: Sequence[Job]) -> None:
        for_each(jobs, self._start)

    def _start(self, job: Job) -> None:
        def on_return(_: object) -> None:
            self._tracing.remove(job)
            self.release(job)

        self._tracing.add(job)
        tracing = self._threads.run(self._trace, job)
        tracing.add_done_callback(on_return)
        job.after(asyncio.shield(tracing), job.conclude)

    def _trace(self, job: Job) -> Ending:
        try:
            state = self._canvas.trace(job)
        except BaseException as error:
            return Unreadable(f"Celery cannot run it ({type(error).__name__})")
        if state == "REJECTED":
            return Unreadable("the task rejected it")
        if state == "FAILURE":
            log.warning("task.failed", id=job.message.id, task=job.message.task)
        return Outcome(state, stored=True, followed=True)
