"""How fast a model has lately been, and so how much work to hold for it."""

import math

from models.batcher import Line
from models.rows import Batch

HELD_SECONDS = 2
# Tokens. With fewer than the fewest, a slow model has too few waiting rows to fill its batches.
_FEWEST_HELD, _FIRST_HELD, _MOST_HELD = 2560, 4096, 262_144
_QUICK_SECONDS = 0.03
_MEMORY = 0.95
_ABOUT = 1.25  # rows and buckets seldom add up to just the size that was asked for
_LIVE_SECONDS = 10  # how long after its last lone job a line counts as live
_SHORTEST_BATCH_SECONDS = 0.008  # with shorter batches, the calls would cost the backlog too much


class Pace:
    def __init__(self, streams: int) -> None:
        self.most_held = _FIRST_HELD
        self.is_quick = False  # a stream would spend a real part of its time waiting to be fed
        self._streams = streams
        self._tokens = self._slots = self._seconds = 0.0
        self._rate = 0.0  # tokens a second, on one stream
        self._under_way: dict[int, tuple[float, int]] = {}  # when each batch left, and its tokens
        self._live: dict[Line, tuple[float, float]] = {}  # a line's last lone job, and typical size

    def arrive(self, line: Line, tokens: int, was_idle: bool, now: float) -> None:
        """A line is live while its jobs find none of their own waiting: somebody awaits each."""
        if was_idle:
            _, typical = self._live.get(line, (now, tokens))
            self._live[line] = now, min(tokens, (3 * typical + tokens) / 4)

    def live_tokens(self, line: Line, now: float) -> float:
        """The size of the smallest live jobs that a batch of this line would keep waiting, or 0."""
        return min(
            (
                tokens
                for other, (last, tokens) in self._live.items()
                if other != line and other.priority <= line.priority and now < last + _LIVE_SECONDS
            ),
            default=0,
        )

    def share(self, line: Line, waiting: int, now: float) -> float:
        """The tokens for the next stream.

        A live job should wait less long than it runs, so one stream keeps to short batches.
        """
        even = self._even_share(waiting, now)
        if live := self.live_tokens(line, now):
            short = max(live / 2, self._rate * _SHORTEST_BATCH_SECONDS)
            if all(tokens > _ABOUT * short for _, tokens in self._under_way.values()):
                return min(even, short)
        return even

    def _even_share(self, waiting: int, now: float) -> float:
        """So that all streams end their work together."""
        if self.is_quick:  # one more call would cost what it saves
            return math.inf
        left = sum(
            max(tokens - (now - sent) * self._rate, 0) for sent, tokens in self._under_way.values()
        )
        return (waiting + left) / self._streams

    def start(self, batch: Batch, tokens: int, now: float) -> None:
        self._under_way[id(batch)] = now, tokens

    def abandon(self) -> None:
        self._under_way.clear()

    def record(self, batch: Batch, seconds: float) -> int:
        """Returns the batch's tokens."""
        _, tokens = self._under_way.pop(id(batch))
        self._tokens = self._tokens * _MEMORY + tokens
        self._slots = self._slots * _MEMORY + batch.slots
        self._seconds = self._seconds * _MEMORY + seconds
        self._rate = self._tokens / self._seconds
        held = self._streams * self._rate * HELD_SECONDS
        self.most_held = int(min(max(held, _FEWEST_HELD), _MOST_HELD))
        self.is_quick = 1024 / self._rate < _QUICK_SECONDS
        return tokens

    @property
    def fill(self) -> float | None:
        """The share of computed slots that held real tokens."""
        return round(self._tokens / self._slots, 3) if self._slots else None
