"""The client's logic, with no I/O: generators that yield what a sync or async driver must do."""

import hashlib
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple, TypedDict, TypeVar

import redis

from bucketline import wire
from bucketline.address import RECONNECT
from bucketline.errors import BucketlineError, InvalidJob, JobRevoked, ResultTimeout
from bucketline.jobs import Job, Limits, parse_line
from bucketline.results import result_type

T = TypeVar("T")
Command = tuple[Any, ...]
Item = Job | Mapping[str, Any] | BucketlineError
_CHUNK = 256
_DOUBT_SECONDS = 1.0

# A job with a stored SUCCESS is not queued again. Any other end is forgotten, and retried.
_PUSH_UNLESS_DONE = (
    wire.STATUS_LUA
    + wire.AS_REPLY_LUA
    + """
for i = 1, #ARGV do
  if status(redis.call('GET', KEYS[i + 1])) ~= 'SUCCESS' then
    local pushed = redis.pcall('LPUSH', KEYS[1], ARGV[i])
    if type(pushed) == 'table' then return as_reply(pushed) end
    redis.call('DEL', KEYS[i + 1])
  end
end
"""
)


class Options(TypedDict, total=False):
    """How to send a job. None of these changes its answer."""

    timeout: float | None  # seconds to wait for a result
    queue: str
    priority: int  # 0, the most urgent, to 9
    expires: float | datetime | None  # seconds from now, or a time, by which it must have started
    idempotency_key: str | None


class Take(NamedTuple):
    """Ask the driver for up to this many of the caller's jobs. Fewer means there are no more."""

    most: int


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


# A command is sent and its reply comes back, a float is slept, a `Finished` goes to the caller.
Steps = Generator[Command | float | Take | Finished, Any, T]


class Sent(NamedTuple):
    id: str
    task: str
    expires: float  # on the wall clock
    message: bytes = b""


def resume(steps: Steps[None], reply: Any) -> Command | float | Take | Finished | None:
    """The next step, or None at the end. An exception is raised where the last step stands."""
    try:
        return steps.throw(reply) if isinstance(reply, Exception) else steps.send(reply)
    except StopIteration:
        return None


def push_one(job: Job, options: Options, limits: Limits | None) -> tuple[Sent, Command]:
    sent = _prepare(job, options, limits)
    return sent, _push([sent], options)


def wait(job: Sent, timeout: float | None) -> Steps[None]:
    clock = _Clock(timeout, f"job {job.id}")
    while True:
        stored = yield from clock.insist(("GET", wire.RESULT_PREFIX + job.id))
        if finished := _finished(job, stored):
            yield finished
            return
        if clock.is_in_doubt():
            yield from _leave_replica(job, clock)
        yield clock.pause()


def stream(
    options: Options, limits: Limits | None, window: int, on_wait: Callable[[], None] | None
) -> Steps[None]:
    """Keep up to `window` jobs in Redis, and hand over their ends in the order they came in."""
    if window < 1:
        raise ValueError("window must be at least 1")
    key = _list_for(options)
    yield ("PING",)  # a wrong address fails now, and only a later outage is waited out
    pending: deque[Sent | Finished] = deque()
    clock, more = _Clock(options["timeout"], "the next job of the stream"), True
    unseen: Sent | None = None  # a job that was nowhere in Redis at the last look
    while more or pending:
        while more and window - len(pending) >= (size := min(_CHUNK, -(-window // 2))):
            items = yield Take(size)
            more, fresh = len(items) == size, []
            for item in items:
                try:
                    job = _as_job(item)
                    fresh.append(_prepare(job, options, limits))
                    pending.append(fresh[-1])
                except BucketlineError as error:
                    pending.append(Finished(None, None, error=error))
            clock.restart()
            if fresh:
                yield from clock.insist(_push(fresh, options))
        asked = {n: job for n, job in enumerate(islice(pending, _CHUNK)) if isinstance(job, Sent)}
        if asked:
            keys = [wire.RESULT_PREFIX + job.id for job in asked.values()]
            replies = yield from clock.insist(("MGET", *keys))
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
            if (yield from _is_under_way(head, key, clock)):
                unseen = None
            elif head is not unseen:  # it may be on its way from the list to a node
                unseen = head
            else:  # its result has expired, or Redis has lost its data
                unfinished = [job for job in pending if isinstance(job, Sent)]
                for start in range(0, len(unfinished), _CHUNK):
                    again = _push_unless_done(unfinished[start : start + _CHUNK], options)
                    yield from clock.insist(again)
        if pending and handed < min(_CHUNK, window) // 2:
            yield max(clock.pause(), min(len(pending) * 2e-5, 0.005))


def _is_under_way(job: Sent, key: str, clock: "_Clock") -> Steps[bool]:
    yield from _leave_replica(job, clock)
    if (yield from clock.ask(("LPOS", key, job.message, "RANK", -1), 0)) is not None:
        return True
    for index in (wire.RUNNING, wire.SCHEDULED_IDS):
        if (yield from clock.ask(("HEXISTS", index, job.id), True)):
            return True
    return False


def _leave_replica(job: Sent, clock: "_Clock") -> Steps[None]:
    """A former primary goes on answering reads. GETEX counts as a write, and so reconnects."""
    yield from clock.ask(("GETEX", wire.RESULT_PREFIX + job.id), None)


class _Clock:
    def __init__(self, timeout: float | None, what: str) -> None:
        self._timeout, self._what = math.inf if timeout is None else timeout, what
        self.restart()

    def restart(self) -> None:
        self._started, self._next_doubt = time.monotonic(), _DOUBT_SECONDS

    def is_in_doubt(self) -> bool:
        """True now and then during a long wait, and ever more seldom."""
        waited = time.monotonic() - self._started
        if is_due := waited > self._next_doubt:
            self._next_doubt = waited + min(max(waited / 4, _DOUBT_SECONDS), 10)
        return is_due

    def ask(self, command: Command, if_refused: Any) -> Steps[Any]:
        """For what a narrow ACL need not allow."""
        try:
            return (yield from self.insist(command))
        except redis.ResponseError:
            return if_refused

    def pause(self, cause: str = "Is a worker listening on its queue?") -> float:
        """Polling adds at most an eighth to the time waited, and asks little of Redis."""
        waited = time.monotonic() - self._started
        if waited >= self._timeout:
            raise ResultTimeout(f"no result for {self._what} in {self._timeout:g} s. {cause}")
        return min(max(waited / 8, 0.0005), 0.25, self._timeout - waited)

    def insist(self, command: Command) -> Steps[Any]:
        """Send a command until Redis answers. A job pushed twice is still computed once."""
        while True:
            try:
                return (yield command)
            except redis.AuthenticationError:
                raise
            except RECONNECT as error:
                yield self.pause(f"Redis does not answer: {error}")


def _as_job(item: Item) -> Job:
    if isinstance(item, BucketlineError):
        raise item
    return item if isinstance(item, Job) else parse_line(item)


def _prepare(job: Job, options: Options, limits: Limits | None) -> Sent:
    arguments = job.__pydantic_serializer__.to_json(job, exclude_defaults=True)
    if (key := options.get("idempotency_key")) is None:
        job_id = str(uuid.uuid4())
    else:
        # The arguments are part of the id, so one key can never return another job's answer.
        digest = hashlib.sha256(f"{key!a} {job.task_name} ".encode() + arguments).digest()
        job_id = str(uuid.UUID(bytes=digest[:16], version=5))
    expires = options.get("expires")
    if isinstance(expires, int | float):
        expires = datetime.now(UTC) + timedelta(seconds=expires)
    when = expires.astimezone(UTC).isoformat() if expires else None
    message = wire.message(
        job.task_name, job_id, arguments, options["queue"], options.get("priority", 0), when
    )
    if limits:
        job.check(limits)
        limits.require("max_message_bytes", len(message), "bytes in the message")
    return Sent(job_id, job.task_name, expires.timestamp() if expires else math.inf, message)


def _list_for(options: Options) -> str:
    queue, priority = options["queue"], options.get("priority", 0)
    if not isinstance(queue, str) or not queue:
        raise InvalidJob("queue: must be a name")
    if not isinstance(priority, int) or not 0 <= priority <= 9:
        raise InvalidJob("priority: must be a whole number from 0, the most urgent, to 9")
    return wire.queue_lists(queue)[priority // 3]


def _push(jobs: Sequence[Sent], options: Options) -> Command:
    if options.get("idempotency_key") is None:
        return ("LPUSH", _list_for(options), *(job.message for job in jobs))
    return _push_unless_done(jobs, options)


def _push_unless_done(jobs: Sequence[Sent], options: Options) -> Command:
    keys = [_list_for(options), *(wire.RESULT_PREFIX + job.id for job in jobs)]
    return ("EVAL", _PUSH_UNLESS_DONE, len(keys), *keys, *(job.message for job in jobs))


def _finished(job: Sent, stored: bytes | None) -> Finished | None:
    if (state := wire.finished_state(stored)) is None:
        return None
    if state["status"] == "SUCCESS":
        return Finished(job.id, job.task, state["result"])
    error = wire.stored_error(state["result"])
    if isinstance(error, JobRevoked) and str(error) == "expired" and time.time() < job.expires:
        return None  # that was another caller's copy, under the same idempotency key
    return Finished(job.id, job.task, error=error)
