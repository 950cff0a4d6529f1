"""Blocking work, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any


class Threads(Executor):
    """Daemon threads, started as needed. The standard pool is joined at exit, which an absent
    Redis would block."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._unstarted = name, most
        self._idle = threading.Semaphore(0)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def submit[T](self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, lambda: call(*args, **kwargs)))
        if not self._idle.acquire(blocking=False) and self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        return future

    def run[T](self, call: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self, call, *args)

    def _serve(self) -> None:
        while True:
            self._fulfil(*self._calls.get())
            self._idle.release()

    @staticmethod
    def _fulfil(future: Future[Any], call: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
