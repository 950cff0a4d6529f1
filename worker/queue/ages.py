"""How long the job at the front of a line has waited.

Our client's messages say when they were queued, and plain Celery's do not. For those, each look
notes the newest message. While that one is in the list, all before it have waited since that look.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

_MOST_MARKS = 32
_LARGEST_MARK = 65_536  # bytes
_HANDED_BACK = 10_000  # messages that may return to the front, and so move a mark back


class _Mark(NamedTuple):
    seen: float
    message: bytes
    depth: int  # from the front, then


class Age:
    """`queued_at` reads a message's own time, if it has one."""

    def __init__(self, client: Any, key: str, queued_at: Callable[[bytes], float | None]) -> None:
        self._client, self._key, self._queued_at = client, key, queued_at
        self._marks: list[_Mark] = []
        self._front: int | None = None  # the hash of its message
        self._since = 0.0

    def look(self, depth: int, now: float) -> float:
        """For a message with no time of its own, never more than the truth."""
        front = self._client.lindex(self._key, -1) if depth else None
        if front is None:
            self._marks, self._front = [], None
            return 0
        if hash(front) != self._front:
            stamp = self._queued_at(front)
            self._front, self._since = hash(front), stamp or self._oldest_mark() or now
        self._mark(depth, now)
        return max(now - self._since, 0)

    def _oldest_mark(self) -> float | None:
        while self._marks:
            seen, message, depth = self._marks[0]
            found = self._client.lpos(self._key, message, rank=-1, maxlen=depth + _HANDED_BACK)
            if found is not None:
                return seen
            del self._marks[0]
        return None

    def _mark(self, depth: int, now: float) -> None:
        newest = self._client.lindex(self._key, 0)
        if not newest or len(newest) > _LARGEST_MARK:
            return
        if not self._marks or self._marks[-1].message != newest:
            self._marks.append(_Mark(now, newest, depth))
        if len(self._marks) > _MOST_MARKS:  # drop the one that leaves the smallest gap
            times = [mark.seen for mark in self._marks]
            del self._marks[min(range(1, _MOST_MARKS), key=lambda n: times[n + 1] - times[n - 1])]
