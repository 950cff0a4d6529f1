"""Which rows run together, and in what order. Pure logic: no threads, clock or I/O."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Generic, NamedTuple, Protocol, TypeVar

from models.rows import Batch, Bucket, Row

Owner = TypeVar("Owner")
Key = TypeVar("Key")

# A model call costs about as much as this many token slots, and a slot costs twice as much in a
# lane of this length as in a very short one. Both are rough, and hold for small and large models.
CALL_SLOTS = 64
DOUBLING_LENGTH = 1024
_GOOD_ENOUGH = 0.98
# Jobs below each of these numbers of tokens queue apart from larger ones.
SIZE_CLASSES = (4096, 32_768, 262_144)


class Line(Protocol):
    """Where a job came from. Priority 0 is the most urgent."""

    @property
    def priority(self) -> int: ...


class _OnlyLine(NamedTuple):
    priority: int = 0


_ONLY_LINE = _OnlyLine()


@dataclass(slots=True, eq=False)
class Entry(Generic[Owner]):
    owner: Owner
    index: int  # among its owner's rows
    row: Row
    length: int
    taken: bool = False


Lanes = list[list[Entry[Owner]]]


class _Pool(Generic[Owner]):
    """The waiting rows of one size class, by age and by length."""

    def __init__(self) -> None:
        self.by_age: deque[Entry[Owner]] = deque()
        self.by_length: dict[int, deque[Entry[Owner]]] = {}
        self.lengths = 0  # bit n is set while a row of n tokens waits
        self.tokens = 0

    def add(self, entry: Entry[Owner]) -> None:
        self.by_age.append(entry)
        if entry.length not in self.by_length:
            self.by_length[entry.length] = deque()
        self.by_length[entry.length].append(entry)
        self.lengths |= 1 << entry.length
        self.tokens += entry.length

    def remove(self, lanes: Lanes[Owner]) -> None:
        for lane in lanes:
            for entry in lane:
                entry.taken = True
                self.tokens -= entry.length
                peers = self.by_length[entry.length]
                peers.popleft()
                if not peers:
                    self.lengths ^= 1 << entry.length
        while self.by_age and self.by_age[0].taken:
            self.by_age.popleft()

    def lanes(self, bucket: Bucket) -> Iterator[list[Entry[Owner]]]:
        """Lanes as they would be filled: the oldest row, then always the longest that fits."""
        used: dict[int, int] = {}  # how many rows of each length these lanes hold
        unused = self.lengths
        oldest: int | None = self.by_age[0].length
        for _ in range(bucket.lanes):
            lane: list[Entry[Owner]] = []
            room, markers, longest = bucket.length, bucket.markers, bucket.length
            while length := oldest or _longest_within(unused, longest):
                oldest = None
                peers, position = self.by_length[length], used.get(length, 0)
                entry = peers[position]
                if len(entry.row.markers) > markers:
                    longest = length - 1
                    continue
                used[length] = position + 1
                if position + 1 == len(peers):
                    unused ^= 1 << length
                lane.append(entry)
                if not bucket.fixed:
                    break
                room, markers = room - length, markers - len(entry.row.markers)
                longest = min(room, longest)
            if not lane:
                return
            yield lane


def _longest_within(lengths: int, limit: int) -> int:
    """The highest bit set in `lengths` that is not above `limit`, or 0."""
    return ((lengths & ((2 << limit) - 1)) | 1).bit_length() - 1


class _Turns(Generic[Key]):
    """Shares a model equally, by tokens, between those that have rows waiting."""

    def __init__(self) -> None:
        self.waiting: dict[Key, int] = {}
        self._served: dict[Key, int] = {}
        self._level = 0  # what each would have been served by now, had it never been idle

    def add(self, key: Key, tokens: int) -> None:
        if key not in self.waiting:
            # The idle save up no turns, but may run one small job ahead of the rest.
            lead = tokens if tokens <= SIZE_CLASSES[0] else 0
            self._served[key] = max(self._served.get(key, 0), self._level - lead)
        self.waiting[key] = self.waiting.get(key, 0) + tokens

    def next(self) -> Key:
        return min(self.waiting, key=self._served.__getitem__)

    def serve(self, key: Key, tokens: int) -> None:
        self._level = max(self._level, self._served[key])
        self._served[key] += tokens
        self.remove(key, tokens)

    def remove(self, key: Key, tokens: int) -> None:
        self.waiting[key] -= tokens
        if not self.waiting[key]:
            del self.waiting[key]


class Batcher(Generic[Owner]):
    """Rows wait here until the model is free.

    The most urgent lines go first. Lines of one priority take equal turns, by tokens, and so do the
    size classes within a line, so that a job waits only behind jobs of about its own size. A batch
    holds its class's oldest row, in the smallest bucket that fits it, unless waiting rows fill a
    longer one so much better that it runs more tokens for the cost.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.tokens = 0
        self._buckets = sorted(buckets)
        self._most_slots = max(bucket.length * bucket.lanes for bucket in buckets)
        self._options = lru_cache(512)(self._rank)
        self._lines: dict[int, _Turns[Line]] = defaultdict(_Turns)  # by priority
        self._classes: dict[Line, _Turns[int]] = defaultdict(_Turns)
        self._pools: dict[tuple[Line, int], _Pool[Owner]] = defaultdict(_Pool)

    @property
    def modest_tokens(self) -> int:
        """Those of jobs in the two smallest size classes."""
        return sum([pool.tokens for (_, size), pool in self._pools.items() if size < 2])

    def tokens_of(self, line: Line) -> int:
        return self._lines[line.priority].waiting.get(line, 0)

    def next_line(self) -> Line:
        """Whose rows the next batch holds. Needs `tokens` above 0."""
        return self._lines[min(p for p, turns in self._lines.items() if turns.waiting)].next()

    def add(self, owner: Owner, rows: Iterable[Row], line: Line = _ONLY_LINE) -> int:
        """Queue a job's rows, each of which must fit some bucket. Returns their tokens."""
        entries = [Entry(owner, index, row, row.length) for index, row in enumerate(rows)]
        if tokens := sum([entry.length for entry in entries]):
            size = bisect_left(SIZE_CLASSES, tokens)
            self._lines[line.priority].add(line, tokens)
            self._classes[line].add(size, tokens)
            self.tokens += tokens
            pool = self._pools[line, size]
            for entry in entries:
                pool.add(entry)
        return tokens

    def take(self, share: float = math.inf) -> tuple[Batch, list[Entry[Owner]]]:
        """The next batch, and its entries in the order of its rows. Needs `tokens` above 0.

        Tokens past `share` count for nothing, as when another stream would run them sooner.
        """
        line = self.next_line()
        size = self._classes[line].next()
        pool = self._pools[line, size]
        bucket, lanes = self._plan(pool, int(min(share, pool.tokens, self._most_slots)))
        pool.remove(lanes)
        entries = [entry for lane in lanes for entry in lane]
        tokens = sum([entry.length for entry in entries])
        self._lines[line.priority].serve(line, tokens)
        self._classes[line].serve(size, tokens)
        self.tokens -= tokens
        return Batch(bucket, [[entry.row for entry in lane] for lane in lanes]), entries

    def drop(self, unwanted: Callable[[Owner], bool]) -> None:
        """Forget the rows of some jobs."""
        for (line, size), old in list(self._pools.items()):
            pool = self._pools[line, size] = _Pool()
            for entry in old.by_age:
                if not entry.taken and not unwanted(entry.owner):
                    pool.add(entry)
            if dropped := old.tokens - pool.tokens:
                self._lines[line.priority].remove(line, dropped)
                self._classes[line].remove(size, dropped)
                self.tokens -= dropped

    def _plan(self, pool: _Pool[Owner], wanted: int) -> tuple[Bucket, Lanes[Owner]]:
        oldest = pool.by_age[0]
        wanted = max(wanted, oldest.length)
        options = self._options(oldest.length, wanted)
        fitting = (option for option in options if len(oldest.row.markers) <= option[2].markers)
        if not self._buckets[0].fixed:
            # A lane costs the same whatever it holds, so rows that fit a shorter bucket stay.
            bucket = min(bucket for _, _, bucket in fitting)
            lengths = (each.length for each in self._buckets if each.length < bucket.length)
            shorter, lanes = max(lengths, default=0), pool.lanes(bucket)
            return bucket, [next(lanes), *takewhile(lambda lane: lane[0].length > shorter, lanes)]
        best = 0.0
        for promise, cost, bucket in fitting:
            if best >= promise * _GOOD_ENOUGH:
                break
            filled = list(pool.lanes(bucket))
            tokens = sum([entry.length for lane in filled for entry in lane])
            if (worth := min(tokens, wanted) / cost) > best:
                best, plan = worth, (bucket, filled)
        return plan

    def _rank(self, length: int, tokens: int) -> list[tuple[float, float, Bucket]]:
        """The buckets for a row, best first by the tokens they could run for their cost."""
        ranked = []
        for bucket in self._buckets:
            if bucket.length >= length:
                slots = bucket.length * bucket.lanes
                cost = (slots + CALL_SLOTS) * (1 + bucket.length / DOUBLING_LENGTH)
                ranked.append((min(slots, tokens) / cost, cost, bucket))
        return sorted(ranked, reverse=True)


def batches(
    rows: Sequence[Row], buckets: Sequence[Bucket]
) -> Iterator[tuple[Batch, list[Entry[None]]]]:
    """Every batch for a list of rows."""
    batcher: Batcher[None] = Batcher(buckets)
    batcher.add(None, rows)
    while batcher.tokens:
        yield batcher.take()
