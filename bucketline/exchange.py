"""The client's logic, with no I/O: generators that yield what a sync or async driver must do."""

import hashlib
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import redis
from pydantic_core import to_json

from bucketline import scripts, wire
from bucketline.address import RECONNECT
from bucketline.errors import BucketlineError, JobRevoked, ResultTimeout
from bucketline.jobs import Job, Limits, parse_line
from bucketline.layout import Layout
from bucketline.options import Delivery
from bucketline.results import result_type
from bucketline.values import plain

T = TypeVar("T")
Command = tuple[Any, ...]
Item = Job | Mapping[str, Any] | BucketlineError
_CHUNK = 256
_LIKELY_CAUSE = "Is a worker listening on its queue, with the same Redis settings?"
_DOUBT_SECONDS = 1.0
_CANCELLED_SECONDS = 86_400  # for so long, a cancelled job that is still queued will not run


class Take(NamedTuple):
    """Ask the driver for up to this many of the caller's jobs. Fewer means there are no more."""

    most: int


class Bulk(NamedTuple):
    """A command whose reply says nothing of its items, so that more may join them."""

    head: Command
    items: Sequence[Any]


class AtResults(NamedTuple):
    """A command for the results' database."""

    command: Command


class Watch(NamedTuple):
    """Read a job's state. A driver may go on reading it, until the job ends or `until`."""

    key: str
    since: float  # both on the monotonic clock
    until: float


@dataclass(frozen=True, slots=True)
class Finished:
    """How one job of a stream ended. `id` is None if it was refused before it was sent."""

    id: str | None
    task: str | None
    json: Any = None
    error: BucketlineError | None = None

    def result(self) -> Any:
        """The typed result. Raises the job's error if it has one."""
        if self.error:
            raise self.error
        return result_type(self.task).validate_python(self.json)


# A request is sent and its reply comes back, a float is slept, a `Finished` goes to the caller.
Request = Command | Bulk | AtResults | Watch
Step = Request | float | Take | Finished
Steps = Generator[Step, Any, T]


class Sent(NamedTuple):
    id: str
    task: str
    expires: float  # on the wall clock
    message: bytes = b""


def resume(steps: Steps[None], reply: Any) -> Step | None:
    """The next step, or None at the end. An exception is raised where the last step stands."""
    try:
        return steps.throw(reply) if isinstance(reply, Exception) else steps.send(reply)
    except StopIteration:
        return None


def poll_pause(waited: float) -> float:
    """Polling adds at most an eighth to the time waited, and asks little of Redis."""
    return min(max(waited / 8, 0.0005), 0.25)


def shortest_pause(jobs: int) -> float:
    """Between looks at so many jobs, so that looking takes a small part of the time."""
    return min(jobs * 2e-5, 0.005)


def push_one(
    layout: Layout, job: Job, delivery: Delivery, limits: Limits | None
) -> tuple[Sent, Bulk]:
    sent = _prepare(job, delivery, limits)
    return sent, _push(layout, [sent], delivery)


def cancel(layout: Layout, job_id: str) -> Command:
    error = wire.exception("celery.exceptions", "TaskRevokedError", "cancelled")
    state = to_json(wire.state("REVOKED", error, job_id))
    return ("EVAL", _script(layout, scripts.CANCEL), 0, job_id, state, _CANCELLED_SECONDS)


def forget(layout: Layout, job_id: str) -> Bulk:
    return Bulk(("EVAL", _script(layout, scripts.FORGET), 0), [job_id])


def wait(layout: Layout, job: Sent, timeout: float | None) -> Steps[None]:
    clock, key = _Clock(timeout, f"job {job.id}"), layout.results + job.id
    while True:
        stored = yield from clock.insist(clock.watch(key))
        if finished := _finished(job, stored):
            yield finished
            return
        if clock.is_in_doubt():
            yield from _leave_replica(key, clock)
        yield clock.pause()


def stream(
    layout: Layout,
    delivery: Delivery,
    limits: Limits | None,
    window: int,
    on_wait: Callable[[], None] | None,
) -> Steps[None]:
    """Keep up to `window` jobs in Redis, and hand over their ends in the order they came in."""
    if (window := plain(window)) < 1:
        raise ValueError("window must be at least 1")
    yield ("PING",)  # a wrong address fails now, and only a later outage is waited out
    pending: deque[Sent | Finished] = deque()
    clock, more = _Clock(delivery.timeout, "the next job of the stream"), True
    unseen: Sent | None = None  # a job that was nowhere in Redis at the last look
    while more or pending:
        while more and window - len(pending) >= (size := min(_CHUNK, -(-window // 2))):
            items = yield Take(size)
            more, fresh = len(items) == size, []
            for item in items:
                try:
                    job = _as_job(item)
                    fresh.append(_prepare(job, delivery, limits))
                    pending.append(fresh[-1])
                except BucketlineError as error:
                    pending.append(Finished(None, None, error=error))
            clock.restart()
            if fresh:
                yield from clock.insist(_push(layout, fresh, delivery))
        asked = {n: job for n, job in enumerate(islice(pending, _CHUNK)) if isinstance(job, Sent)}
        if asked:
            keys = [layout.results + job.id for job in asked.values()]
            replies = yield from clock.insist(AtResults(("MGET", *keys)))
            for (position, sent), stored in zip(asked.items(), replies, strict=True):
                if stored:
                    pending[position] = _finished(sent, stored) or sent
        handed = 0
        while pending and isinstance(head := pending[0], Finished):
            pending.popleft()
            yield head
            handed += 1
        if handed:
            clock.restart()
        elif on_wait:
            on_wait()
        if pending and isinstance(head := pending[0], Sent) and clock.is_in_doubt():
            if (yield from _is_under_way(layout, head, delivery, clock)):
                unseen = None
            elif head is not unseen:  # it may be on its way from the list to a node
                unseen = head
            else:  # its result has expired, or Redis has lost its data
                unfinished = [job for job in pending if isinstance(job, Sent)]
                for start in range(0, len(unfinished), _CHUNK):
                    again = _push_unless_done(layout, unfinished[start : start + _CHUNK], delivery)
                    yield from clock.insist(again)
        if pending and handed < min(_CHUNK, window) // 2:
            yield max(clock.pause(), shortest_pause(len(pending)))


def _is_under_way(layout: Layout, job: Sent, delivery: Delivery, clock: "_Clock") -> Steps[bool]:
    yield from _leave_replica(layout.results + job.id, clock)
    if layout.result_db != layout.db:  # the broker's connection is another, and must leave too
        yield from clock.ask(("DEL", layout.own("unused")), None)
    key = layout.list_for(delivery.queue, delivery.priority)
    if (yield from clock.ask(("LPOS", key, job.message, "RANK", -1), 0)) is not None:
        return True
    for index in ("running", "schedule:ids"):
        if (yield from clock.ask(("HEXISTS", layout.own(index), job.id), True)):
            return True
    return False


def _leave_replica(key: str, clock: "_Clock") -> Steps[None]:
    """A former primary goes on answering reads. GETEX counts as a write, and so reconnects."""
    yield from clock.ask(AtResults(("GETEX", key)), None)


class _Clock:
    def __init__(self, timeout: float | None, what: str) -> None:
        self._timeout, self._what = math.inf if timeout is None else timeout, what
        self.restart()

    def restart(self) -> None:
        self._started, self._next_doubt = time.monotonic(), _DOUBT_SECONDS

    def watch(self, key: str) -> Watch:
        return Watch(key, self._started, self._started + min(self._next_doubt, self._timeout))

    def is_in_doubt(self) -> bool:
        """True now and then during a long wait, and ever more seldom."""
        waited = time.monotonic() - self._started
        if is_due := waited > self._next_doubt:
            self._next_doubt = waited + min(max(waited / 4, _DOUBT_SECONDS), 10)
        return is_due

    def ask(self, request: Request, if_refused: Any) -> Steps[Any]:
        """For what a narrow ACL need not allow."""
        try:
            return (yield from self.insist(request))
        except redis.ResponseError:
            return if_refused

    def pause(self, cause: str = _LIKELY_CAUSE) -> float:
        waited = time.monotonic() - self._started
        if waited >= self._timeout:
            raise ResultTimeout(f"no result for {self._what} in {self._timeout:g} s. {cause}")
        return min(poll_pause(waited), self._timeout - waited)

    def insist(self, request: Request) -> Steps[Any]:
        """Send a request until Redis answers. A job pushed twice is still computed once."""
        while True:
            try:
                return (yield request)
            except redis.AuthenticationError:
                raise
            except RECONNECT as error:
                yield self.pause(f"Redis does not answer: {error}")


def _as_job(item: Item) -> Job:
    if isinstance(item, BucketlineError):
        raise item
    return item if isinstance(item, Job) else parse_line(item)


def _prepare(job: Job, delivery: Delivery, limits: Limits | None) -> Sent:
    arguments = job.__pydantic_serializer__.to_json(job, exclude_defaults=True)
    if (key := delivery.idempotency_key) is None:
        job_id = str(uuid.uuid4())
    else:
        # The arguments are part of the id, so one key can never return another job's answer.
        digest = hashlib.sha256(f"{key!a} {job.task_name} ".encode() + arguments).digest()
        job_id = str(uuid.UUID(bytes=digest[:16], version=5))
    expires = delivery.expiry()
    when = expires.isoformat() if expires else None
    message = wire.message(
        job.task_name, job_id, arguments, delivery.queue, delivery.priority, when, delivery.headers
    )
    if limits:
        job.check(limits)
        limits.require("max_message_bytes", len(message), "bytes in the message")
    return Sent(job_id, job.task_name, expires.timestamp() if expires else math.inf, message)


def _push(layout: Layout, jobs: Sequence[Sent], delivery: Delivery) -> Bulk:
    if delivery.idempotency_key is not None:
        return _push_unless_done(layout, jobs, delivery)
    key = layout.list_for(delivery.queue, delivery.priority)
    return Bulk(("LPUSH", key), [job.message for job in jobs])


def _push_unless_done(layout: Layout, jobs: Sequence[Sent], delivery: Delivery) -> Bulk:
    key = layout.list_for(delivery.queue, delivery.priority)
    pairs = [part for job in jobs for part in (job.id, job.message)]
    return Bulk(("EVAL", _script(layout, scripts.PUSH_UNLESS_DONE), 1, key), pairs)


@cache
def _script(layout: Layout, body: str) -> str:
    return layout.lua + scripts.SHARED + body


def _finished(job: Sent, stored: bytes | None) -> Finished | None:
    if (state := wire.finished_state(stored)) is None:
        return None
    if state["status"] == "SUCCESS":
        return Finished(job.id, job.task, state["result"])
    error = wire.stored_error(state["result"])
    if isinstance(error, JobRevoked) and str(error) == "expired" and time.time() < job.expires:
        return None  # that was another caller's copy, under the same idempotency key
    return Finished(job.id, job.task, error=error)
