"""The job kinds as Celery tasks.

The engine answers their messages without calling these. They run only where Celery calls a task
as a function, as `map` and `chunks` do, and then send the job through the queue like any other.
"""

from functools import cache
from typing import Any

from bucketline import exchange
from bucketline.client import Client, Handle
from bucketline.options import Delivery
from bucketline.wire import DEFAULT_QUEUE
from config.settings import Settings
from tasks import KINDS
from worker.celery.canvas import current_job


def register_tasks(app: Any, settings: Settings) -> None:
    client = cache(lambda: Client(**settings.client_arguments()))
    layout = settings.layout

    def run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = KINDS[task.name].job.parse(args, kwargs)
        options: Any = {"queue": DEFAULT_QUEUE, "timeout": None}
        if caller := current_job.get():
            options |= {"queue": caller.line.queue, "priority": caller.line.priority}
            options |= caller.trace_headers()
        sent, push = exchange.push_one(layout, job, Delivery.of(options), None)
        app.writer.execute_command(*push.head, *push.items)
        finished = Handle[Any](sent.id, sent.task, None, client()).wait()
        if finished.error:
            raise finished.error
        return finished.json

    for name in KINDS:
        # Bound, or Celery would call it in place when it is named as an errback.
        app.task(run, name=name, bind=True, typing=False, shared=False)
