"""The worker: `celery -A worker worker`."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`worker.app`, made on demand so that the command line need not import Celery."""
    if name == "app":
        from worker.celery.app import app

        return app
    raise AttributeError(name)
