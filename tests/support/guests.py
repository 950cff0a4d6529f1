"""Tasks for `--include`. They run in a node's folder."""

import time
from pathlib import Path

from celery import shared_task
from celery.result import AsyncResult, GroupResult


@shared_task(name="guests.slow")
def slow():
    while not Path("go-on").exists():
        time.sleep(0.01)
    with Path("returned").open("a") as returns:
        returns.write(".")
    return "late"


@shared_task(name="guests.echo")
def echo(value):
    return value


@shared_task(name="guests.once_more", bind=True)
def once_more(task):
    if not task.request.retries:
        raise task.retry(countdown=0.1)
    return task.request.retries


@shared_task(name="guests.ask", bind=True)
def ask(task, name, kwargs):
    return task.app.send_task(name, kwargs=kwargs).get(timeout=60, disable_sync_subtasks=False)


@shared_task(name="guests.save_group")
def save_group(group_id):
    GroupResult(group_id, [AsyncResult("part")]).save()
