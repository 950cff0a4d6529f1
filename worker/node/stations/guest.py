"""The station of Celery's built-in tasks, and of any that an operator adds with `--include`."""

import asyncio
from functools import partial

import structlog

from worker.celery.canvas import Canvas
from worker.celery.messages import Unreadable
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.stations.base import Context, Station
from worker.node.threads import Threads

log = structlog.get_logger()


class ForeignStation(Station):
    def __init__(self, context: Context, canvas: Canvas) -> None:
        super().__init__(context, "celery", "tasks", "celery")
        self._canvas, self._tracing = canvas, 0

    async def load(self) -> None:
        self._threads = Threads("tasks", 4)

    @property
    def running(self) -> int:
        # Not counted: `celery.map` waits for jobs of ours, so a trial must not wait for it.
        return 0

    def has_room_for(self, job: Job) -> bool:
        return self._tracing < self._threads.count

    def start(self, job: Job) -> None:
        self._tracing += 1
        self._threads.run(self._canvas.trace, job).add_done_callback(partial(self._traced, job))

    def _traced(self, job: Job, tracing: asyncio.Future[str]) -> None:
        self._tracing -= 1
        if error := tracing.exception():
            self.context.outbox.fail(
                job, Unreadable(f"Celery cannot run it ({type(error).__name__})")
            )
        elif (state := tracing.result()) == "REJECTED":
            self.context.outbox.fail(job, Unreadable("the task rejected it"))
        else:
            if state == "FAILURE":
                log.warning("task.failed", id=job.message.id, task=job.message.task)
            self.context.outbox.finish(job, Outcome(state, stored=True), follow=False)
        self.pump()
