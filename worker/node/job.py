"""A job on this node. Only its own methods change its state."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from bucketline.options import trace_headers
from worker.celery.messages import Message
from worker.queue.keys import Line
from worker.queue.offers import Route

if TYPE_CHECKING:
    from worker.node.outcomes import Outcome
    from worker.node.stations.base import Station

type Ending = Outcome | Exception  # `NotHere`, or the error that a job fails with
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

    station: Station | None = None  # where it has a place
    on_ending: Callable[[Job, Ending], None] | None = None
    awaited: asyncio.Future[Any] | None = None
    _ending_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_open(self) -> bool:
        """Whether it is admitted, and has no ending yet."""
        return self.on_ending is not None

    def trace_headers(self) -> dict[str, str]:
        """The trace context of whatever it sends."""
        return self.trace or trace_headers(self.message.headers)

    def start(self, now: float) -> None:
        self._move(State.RUNNING, State.CLAIMED)
        self.started = now

    def end(self) -> None:
        self._move(State.SETTLING, State.CLAIMED, State.RUNNING)

    def settle(self) -> None:
        self._move(State.SETTLED, State.SETTLING)

    def schedule(self) -> None:
        self._move(State.SCHEDULED, State.CLAIMED)

    def hand_back(self) -> None:
        self._move(State.HANDED_BACK, State.CLAIMED, State.RUNNING)

    def leave_station(self) -> None:
        if self.station:
            self.station.release(self)

    def after[T](self, work: asyncio.Future[T], then: Callable[[T], None]) -> None:
        """Go on with the result of some work. An error ends the job, and its end the work."""

        def go_on(_: object) -> None:
            if self.is_open:
                try:
                    then(work.result())
                except Exception as error:
                    self.fail(error)

        self.awaited = work
        work.add_done_callback(go_on)

    def conclude(self, ending: Ending) -> None:
        """Only the first ending counts."""
        if on_ending := self.on_ending:
            self.on_ending = None
            if self.awaited:
                self.awaited.cancel()
                self.awaited = None
            on_ending(self, ending)

    def fail(self, error: Exception) -> None:
        """Conclude with a step's error. One that its own ending raised must end the node."""
        if not self.is_open:
            raise error
        self.conclude(error)

    def interrupt(self, reason: Exception) -> None:
        """Stop waiting for its answer, unless it has begun to end."""
        if self.is_open and self.take_ending():
            self.conclude(reason)

    def take_ending(self) -> bool:
        """True for one caller only: an interruption, or the thread that has the answer."""
        return self._ending_lock.acquire(blocking=False)

    def _move(self, to: State, *allowed: State) -> None:
        if self.state not in allowed:
            raise RuntimeError(f"a job that is {self.state.value} cannot become {to.value}")
        self.state = to


def for_each[T](jobs: Iterable[Job], step: Callable[[Job], T]) -> list[T]:
    """One step of several jobs. An error ends only its own job, which then has no entry.

    A step at a time is faster than a job at a time, since its code stays in the CPU's cache.
    """
    results = []
    for job in jobs:
        try:
            results.append(step(job))
        except Exception as error:
            job.fail(error)
    return results
