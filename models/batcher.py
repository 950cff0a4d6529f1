"""Which rows run together, and in what order. Pure logic: no threads, clock or I/O."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Generic, TypeVar

from models.rows import Batch, Bucket, Row

Owner = TypeVar("Owner")

# A model call costs about as much as this many token slots, and a slot costs twice as much in a
# lane of this length as in a very short one. Both are rough, and hold for small and large models.
CALL_SLOTS = 64
DOUBLING_LENGTH = 1024
_GOOD_ENOUGH = 0.98
# Jobs below each of these numbers of tokens queue apart from larger ones.
SIZE_CLASSES = (4096, 32_768, 262_144)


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
        self.tokens = self.served = 0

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
                self.served += entry.length
                peers = self.by_length[entry.length]
                peers.popleft()
                if not peers:
                    self.lengths ^= 1 << entry.length
        while self.by_age and self.by_age[0].taken:
            self.by_age.popleft()

    def lanes(self, bucket: Bucket) -> Iterator[list[Entry[Owner]]]:
        """Lanes as they would be filled: the oldest row, then always the longest that fits."""
        used: dict[int, int] = {}
        lengths, length = self.lengths, self.by_age[0].length
        for _ in range(bucket.lanes):
            lane: list[Entry[Owner]] = []
            room, markers, longest = bucket.length, bucket.markers, bucket.length
            while length or (length := max((lengths & ((2 << longest) - 1)).bit_length() - 1, 0)):
                peers, position = self.by_length[length], used.get(length, 0)
                entry = peers[position]
                if len(entry.row.markers) > markers:
                    longest, length = length - 1, 0
                    continue
                used[length] = position + 1
                if position + 1 == len(peers):
                    lengths ^= 1 << length
                lane.append(entry)
                room, markers = room - length, markers - len(entry.row.markers)
                longest, length = min(room, longest) if bucket.fixed else 0, 0
            if not lane:
                return
            yield lane


class Batcher(Generic[Owner]):
    """Rows wait here until the model is free.

    A batch holds the oldest row, in the smallest bucket that fits it, unless waiting rows fill a
    longer one so much better that it runs more tokens for the cost. Size classes take equal
    turns, by tokens, so that a job waits only behind jobs of about its own size.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = sorted(buckets)
        self._most_slots = max(bucket.length * bucket.lanes for bucket in buckets)
        self._options = lru_cache(512)(self._rank)
        self._pools: list[_Pool[Owner]] = [_Pool() for _ in range(len(SIZE_CLASSES) + 1)]
        self._served = 0  # the tokens that a class would have run by now, had it never been idle

    @property
    def tokens(self) -> int:
        return sum([pool.tokens for pool in self._pools])

    @property
    def modest_tokens(self) -> int:
        """Those of jobs in the two smallest size classes."""
        return self._pools[0].tokens + self._pools[1].tokens

    def add(self, owner: Owner, rows: Iterable[Row]) -> int:
        """Queue a job's rows, each of which must fit some bucket. Returns their tokens."""
        entries = [Entry(owner, index, row, row.length) for index, row in enumerate(rows)]
        tokens = sum([entry.length for entry in entries])
        pool = self._pools[bisect_left(SIZE_CLASSES, tokens)]
        if not pool.by_age:
            # An idle class saves up no turns. The smallest may run this one job ahead of the rest.
            lead = tokens if pool is self._pools[0] else 0
            pool.served = max(pool.served, self._served - lead)
        for entry in entries:
            pool.add(entry)
        return tokens

    def take(self, share: float = math.inf) -> tuple[Batch, list[Entry[Owner]]]:
        """The next batch, and its entries in the order of its rows. Needs `tokens` above 0.

        Tokens past `share` count for nothing, since another stream would run them sooner.
        """
        pool = min((pool for pool in self._pools if pool.by_age), key=lambda pool: pool.served)
        self._served = max(self._served, pool.served)
        bucket, lanes = self._plan(pool, int(min(share, pool.tokens, self._most_slots)))
        pool.remove(lanes)
        entries = [entry for lane in lanes for entry in lane]
        return Batch(bucket, [[entry.row for entry in lane] for lane in lanes]), entries

    def drop(self, unwanted: Callable[[Owner], bool]) -> None:
        """Forget the rows of some jobs."""
        for number, old in enumerate(self._pools):
            pool = self._pools[number] = _Pool()
            pool.served = old.served
            for entry in old.by_age:
                if not entry.taken and not unwanted(entry.owner):
                    pool.add(entry)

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
