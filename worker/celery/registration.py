"""The job kinds as Celery tasks.

The engine answers their messages without calling these. They run only where Celery calls a task
as a function, as `map` and `chunks` do, and then send the job through the queue like any other.
"""

from functools import cache
from typing import Any

from bucketline.client import Client
from bucketline.wire import DEFAULT_QUEUE
from tasks import KINDS


def register_tasks(app: Any, redis_url: str) -> None:
    client = cache(lambda: Client(redis_url, timeout=None, limits=None))

    def run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = KINDS[task.name].job.parse(args, kwargs)
        caller = app.current_worker_task
        queue = (caller.request.delivery_info or {}).get("routing_key") if caller else None
        finished = client().send(job, queue=queue or DEFAULT_QUEUE).wait()
        if finished.error:
            raise finished.error
        return finished.json

    for name in KINDS:
        # Bound, or Celery would call it in place when it is named as an errback.
        app.task(run, name=name, bind=True, typing=False, shared=False)
