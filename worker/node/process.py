"""A model process, as its worker sees it."""

import asyncio
import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Protocol

from bucketline.errors import ModelUnavailable
from models.child import Child
from models.protocol import Answer, Keep, LoadFailure, Preparing, Progress
from models.rows import Batch
from models.runtimes.base import Loaded, Request
from models.sources import HubUnreachable


class ModelFault(Exception):
    """The process failed in a way that another try may not."""

    loading: str | None = None  # the function that it was loading then


_ERRORS = {"refused": ModelUnavailable, "hub": HubUnreachable, "other": ModelFault}


class Process(Protocol):
    """What a station needs of a model process."""

    loaded: asyncio.Future[Loaded]
    in_flight: int

    def send(self, batch: Batch, owner: Any) -> None: ...

    def keep(self, functions: frozenset[str]) -> None: ...

    def check_deadlines(self) -> None: ...

    def kill(self) -> None: ...


type OnAnswer = Callable[[Any, Answer], None]  # takes what was sent with the batch
type OnFault = Callable[[Exception, list[Any]], None]  # takes that of every batch in flight
type OnNews = Callable[[Loaded | Progress | Preparing], None]  # `Loaded` once tuning changes it
type StartProcess = Callable[[Request, OnAnswer, OnFault, OnNews], Process]


@dataclass
class _Stream:
    connection: Connection
    sent: deque[Any] = field(default_factory=deque)  # what came with each batch in flight
    deadline: float = 0


class ModelProcess:
    """Calls `on_answer` for each batch, or `on_fault` once with all that was in flight."""

    def __init__(
        self, request: Request, on_answer: OnAnswer, on_fault: OnFault, on_news: OnNews
    ) -> None:
        self._patience = request.patience
        self._on_answer, self._on_fault, self._on_news = on_answer, on_fault, on_news
        self._loop = asyncio.get_running_loop()
        self.loaded: asyncio.Future[Loaded] = self._loop.create_future()
        self.in_flight = 0
        self._loading: str | None = None  # on the first stream
        self._child = Child("models.host", request.streams + 1)
        self._news, *self._streams = map(_Stream, self._child.connections)
        for stream in (self._news, *self._streams):
            self._loop.add_reader(stream.connection.fileno(), self._receive, stream)
        self._news.connection.send(request)

    def send(self, batch: Batch, owner: Any) -> None:
        stream = min(self._streams, key=lambda stream: len(stream.sent))
        if not stream.sent and not self._loading:
            stream.deadline = self._loop.time() + self._patience.call
        stream.sent.append(owner)
        self.in_flight += 1
        with contextlib.suppress(OSError):  # if it has died, `_receive` is about to see that
            stream.connection.send_bytes(pickle.dumps(batch))

    def keep(self, functions: frozenset[str]) -> None:
        """It arrives after the batches sent so far, and before any later ones."""
        with contextlib.suppress(OSError):
            for stream in self._streams[:1]:
                stream.connection.send(Keep(functions))

    def check_deadlines(self) -> None:
        now = self._loop.time()
        for stream in self._streams[: 1 if self._loading else None]:
            is_due = (stream.sent or self._loading) and now > stream.deadline
            if is_due and not stream.connection.poll():
                setting = "LOAD" if self._loading else "BATCH"
                self._fail(ModelFault(f"the model hung (BUCKETLINE_{setting}_TIMEOUT_SECONDS)"))
                return

    def kill(self) -> None:
        if self._streams:
            for stream in (self._news, *self._streams):
                self._loop.remove_reader(stream.connection.fileno())
            self._streams, self.in_flight = [], 0
            self._child.kill()

    def _receive(self, stream: _Stream) -> None:
        try:
            reply = stream.connection.recv()
        except EOFError, OSError:
            self._end(None)
            return
        match reply:
            case Answer(finite=True):
                stream.deadline = self._loop.time() + self._patience.call
                self.in_flight -= 1
                self._on_answer(stream.sent.popleft(), reply)
            case Answer():
                self._fail(ModelFault("the model gave NaN or infinity"))
            case Preparing(what, done):
                self._loading = None if done else what
                seconds = self._patience.call if done else self._patience.load
                stream.deadline = self._loop.time() + seconds
                self._on_news(reply)
            case LoadFailure():
                self._end(reply)
            case Loaded() if not self.loaded.done():
                self.loaded.set_result(reply)
            case _:
                self._on_news(reply)

    def _end(self, failure: LoadFailure | None) -> None:
        """What it said last on any connection tells why it ended, and what it was doing."""
        for stream in (self._streams[0], self._news):
            with contextlib.suppress(EOFError, OSError):
                while stream.connection.poll():
                    match reply := stream.connection.recv():
                        case Preparing(what, done):
                            self._loading = None if done else what
                        case LoadFailure():
                            failure = reply
        if failure:
            self._fail(_ERRORS[failure.cause](failure.reason))
        else:
            status = self._child.exit_status(0.2)
            self._fail(ModelFault(f"the model process crashed (exit status {status})"))

    def _fail(self, error: Exception) -> None:
        in_flight = [owner for stream in self._streams for owner in stream.sent]
        if isinstance(error, ModelFault) and self._loading:
            error.loading, in_flight = self._loading, []  # no job is to blame
        self.kill()
        if self.loaded.done():
            self._on_fault(error, in_flight)
        else:
            self.loaded.set_exception(error)
