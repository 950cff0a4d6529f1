"""A model process, as its worker sees it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from bucketline.errors import ModelUnavailable
from models.protocol import Answer, LoadFailure, Preparing
from models.rows import Batch
from models.runtimes.base import Loaded, Request
from models.sources import HubUnreachable

_BUFFER_BYTES = 2**18  # holds all batches in flight, so that sending never blocks


class ModelFault(Exception):
    """The process failed in a way that another try may not."""


_ERRORS = {"refused": ModelUnavailable, "hub": HubUnreachable, "other": ModelFault}


class Process(Protocol):
    """What a station needs of a model process."""

    loaded: asyncio.Future[Loaded]
    in_flight: int

    def send(self, batch: Batch, owner: Any) -> None: ...

    def check_deadlines(self) -> None: ...

    def kill(self) -> None: ...


OnAnswer = Callable[[Any, Answer], None]  # takes what was sent with the batch
OnFault = Callable[[Exception, list[Any]], None]  # takes the same of every batch in flight
StartProcess = Callable[[Request, tuple[float, float], OnAnswer, OnFault], Process]


@dataclass
class _Stream:
    connection: Connection
    sent: deque[Any] = field(default_factory=deque)  # what came with each batch in flight
    deadline: float = 0


def _environment() -> dict[str, str]:
    # Huge pages are about 5% faster. With the threshold, a build's arrays go back to the system.
    defaults = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=2097152"}
    if not sys.stderr.isatty():  # the log is JSON
        defaults |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
    return defaults | dict(os.environ)


class ModelProcess:
    """Calls `on_answer` for each batch, or `on_fault` once with all that was in flight."""

    def __init__(
        self,
        request: Request,
        timeouts: tuple[float, float],  # for a batch, and for loading
        on_answer: OnAnswer,
        on_fault: OnFault,
    ) -> None:
        self._batch_timeout, self._load_timeout = timeouts
        self._on_answer, self._on_fault = on_answer, on_fault
        self._loop = asyncio.get_running_loop()
        self.loaded: asyncio.Future[Loaded] = self._loop.create_future()
        self.in_flight = 0
        ours, theirs = zip(*(socket.socketpair() for _ in range(request.streams + 1)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        # A new interpreter: Core ML does not survive a fork. It must find this copy of the code.
        root = str(Path(__file__).parents[2])
        start = f"import sys; sys.path.append({root!r}); import models.host; models.host.main()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the worker, which then drains
            env=_environment(),
        )
        for end in theirs:
            end.close()
        for end in ours:
            end.setblocking(True)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._lifeline = ours[0]
        self._streams = [_Stream(Connection(end.detach())) for end in ours[1:]]
        for stream in self._streams:
            self._loop.add_reader(stream.connection.fileno(), self._receive, stream)
        self._streams[0].connection.send(request)

    def send(self, batch: Batch, owner: Any) -> None:
        stream = min(self._streams, key=lambda stream: len(stream.sent))
        if not stream.sent:
            stream.deadline = self._loop.time() + self._batch_timeout
        stream.sent.append(owner)
        self.in_flight += 1
        with contextlib.suppress(OSError):  # if it has died, `_receive` is about to see that
            stream.connection.send(batch)

    def check_deadlines(self) -> None:
        now = self._loop.time()
        for stream in self._streams:
            if stream.sent and now > stream.deadline and not stream.connection.poll():
                self._fail(ModelFault("the model hung (BUCKETLINE_BATCH_TIMEOUT_SECONDS)"))
                return

    def kill(self) -> None:
        for stream in self._streams:
            self._loop.remove_reader(stream.connection.fileno())
            stream.connection.close()
        self._streams, self.in_flight = [], 0
        self._lifeline.close()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _receive(self, stream: _Stream) -> None:
        try:
            reply = stream.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
            self._fail(
                ModelFault(f"the model process crashed (exit status {self._process.poll()})")
            )
            return
        match reply:
            case Answer(finite=True):
                stream.deadline = self._loop.time() + self._batch_timeout
                self.in_flight -= 1
                self._on_answer(stream.sent.popleft(), reply)
            case Answer():
                self._fail(ModelFault("the model gave NaN or infinity"))
            case Preparing(done):
                stream.deadline = self._loop.time() + (
                    self._batch_timeout if done else self._load_timeout
                )
            case LoadFailure(reason, cause):
                self._fail(_ERRORS[cause](reason))
            case _ if not self.loaded.done():
                self.loaded.set_result(reply)

    def _fail(self, error: Exception) -> None:
        in_flight = [owner for stream in self._streams for owner in stream.sent]
        self.kill()
        if self.loaded.done():
            self._on_fault(error, in_flight)
        else:
            self.loaded.set_exception(error)
