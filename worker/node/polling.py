"""When to look again at a list that is not empty, since Redis cannot block until it grows."""

from worker.queue.store import Walk

_SHORTEST, _LONGEST = 0.001, 0.02
# A look reads the list's cursors, which are copies of messages, and may be huge. These rates, in
# bytes a second, are about a tenth of Redis's time and a hundredth.
_IF_CHANGED, _IF_UNCHANGED = 30e6, 2e6


class Polling:
    def __init__(self) -> None:
        self.hurry()

    def hurry(self) -> None:
        """There may be something to find at once, and more soon after."""
        self.next = self._next_if_unchanged = 0.0
        self._pause, self._length = _SHORTEST / 2, 0

    def is_cheap(self, now: float) -> bool:
        """Whether to look without first asking if the list's length has changed."""
        return now >= self._next_if_unchanged

    def has_changed(self, length: int, now: float) -> bool:
        if length == self._length:
            self.next = now + _LONGEST
        return length != self._length

    def looked(self, walk: Walk, now: float) -> None:
        """A look came to the end of the list."""
        self._pause, self._length = min(2 * self._pause, _LONGEST), walk.length
        self.next = now + max(self._pause, walk.cursor_bytes / _IF_CHANGED)
        self._next_if_unchanged = now + min(walk.cursor_bytes / _IF_UNCHANGED, 5)
