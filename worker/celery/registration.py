"""The job kinds as Celery tasks.

The engine answers their messages without calling these. They run only where Celery calls a task
as a function, as `map` and `chunks` do, and then send the job through the queue like any other.
"""

from functools import cache
from typing import Any

from bucketline import exchange
from bucketline.client import Client, Handle
from bucketline.wire import DEFAULT_QUEUE
from tasks import KINDS
from worker.celery.canvas import current_job


def register_tasks(app: Any, redis_url: str) -> None:
    client = cache(lambda: Client(redis_url))

    def run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        job, options = (
            KINDS[task.name].job.parse(args, kwargs),
            exchange.Options(queue=DEFAULT_QUEUE),
        )
        if caller := current_job.get():
            options = {"queue": caller.line.queue, "priority": caller.line.celery_priority}
        sent, command = exchange.push_one(job, options, None)
        app.writer.execute_command(*command)
        finished = Handle[Any](sent.id, sent.task, None, client()).wait()
        if finished.error:
            raise finished.error
        return finished.json

    for name in KINDS:
        # Bound, or Celery would call it in place when it is named as an errback.
        app.task(run, name=name, bind=True, typing=False, shared=False)
