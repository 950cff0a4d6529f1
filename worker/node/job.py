"""A job on this node. Only its own methods change its state."""

import asyncio
import threading
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from bucketline.options import trace_headers
from worker.celery.messages import Message
from worker.queue.keys import Line
from worker.queue.offers import Route

# Larger jobs are encoded on another thread, so that small ones pass them.
HEAVY_BYTES = 100_000


class State(Enum):
    CLAIMED = "claimed"
    RUNNING = "running"
    SETTLING = "settling"
    SETTLED = "settled"
    SCHEDULED = "scheduled"
    HANDED_BACK = "handed back"


class NotHere(Exception):
    """The job cannot run on this node for now, and goes back to its list."""


@dataclass(slots=True, eq=False)
class Job:
    tag: bytes  # its field in the node's lease
    line: Line
    size: int
    claimed: float  # on the event loop's clock
    state: State = State.CLAIMED
    started: float = 0
    span: Any = None  # if the node traces
    trace: dict[str, str] | None = None  # that span, as headers

    # What reading it showed.
    message: Message = field(default_factory=Message)
    queued: float | None = None  # seconds from its sending to its claim, if that is known
    arguments: Any = None
    route: Route = ()  # empty if any node can deal with it
    due: float | None = None  # if that is still ahead
    error: Exception | None = None  # if it is known to fail
    extended: bytes = b""  # more members for each state that is stored, as JSON

    # What happened to nodes that held it before. See `trials`.
    deaths: int = 0
    strikes: int = 0
    life: int = 0

    task: asyncio.Task[Any] | None = None  # that lives its story, once begun
    interruption: Exception | None = None
    ending: threading.Lock = field(default_factory=threading.Lock)

    def trace_headers(self) -> dict[str, str]:
        """The trace context of whatever it sends."""
        return self.trace or trace_headers(self.message.headers)

    def start(self, now: float) -> None:
        self._move(State.RUNNING, State.CLAIMED)
        self.started = now

    def end(self) -> None:
        self._move(State.SETTLING, State.CLAIMED, State.RUNNING)
        self.task = None

    def settle(self) -> None:
        self._move(State.SETTLED, State.SETTLING)

    def schedule(self) -> None:
        self._move(State.SCHEDULED, State.CLAIMED)

    def hand_back(self) -> None:
        self._move(State.HANDED_BACK, State.CLAIMED, State.RUNNING)

    def interrupt(self, reason: Exception) -> None:
        """Stop waiting for its answer, unless it has begun to end."""
        if self.task and self.take_ending():
            self.interruption = reason
            self.task.cancel()

    def take_ending(self) -> bool:
        """True for one caller only: an interruption, or the thread that has the answer."""
        return self.ending.acquire(blocking=False)

    def _move(self, to: State, *allowed: State) -> None:
        if self.state not in allowed:
            raise RuntimeError(f"a job that is {self.state.value} cannot become {to.value}")
        self.state = to
