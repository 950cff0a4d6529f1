"""Which rows run together, and in what order. Pure logic: no threads, clock or I/O."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from models.rows import Batch, Bucket, Row

Owner = TypeVar("Owner")

# A model call costs about this many token slots before it computes any. A batch may waste as
# many on rows from shorter buckets, since that can save their call.
CALL_SLOTS = 48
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
        self.served = 0

    def add(self, entry: Entry[Owner]) -> None:
        self.by_age.append(entry)
        if entry.length not in self.by_length:
            self.by_length[entry.length] = deque()
        self.by_length[entry.length].append(entry)
        self.lengths |= 1 << entry.length

    def remove(self, lanes: Lanes[Owner]) -> None:
        for lane in lanes:
            for entry in lane:
                entry.taken = True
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
                longest, length = min(room, longest) if bucket.shared else 0, 0
            if not lane:
                return
            yield lane


class Batcher(Generic[Owner]):
    """Rows wait here until the model is free.

    The oldest row picks the bucket. Size classes take equal turns, by tokens, so that a job
    waits only behind jobs of about its own size.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.tokens = 0
        self._buckets = sorted(buckets, key=lambda bucket: (bucket.length, bucket.markers))
        self._lengths = [bucket.length for bucket in self._buckets]
        self._pools: list[_Pool[Owner]] = [_Pool() for _ in range(len(SIZE_CLASSES) + 1)]

    def add(self, owner: Owner, rows: Iterable[Row]) -> int:
        """Queue a job's rows, each of which must fit some bucket. Returns their tokens."""
        entries = [Entry(owner, index, row, row.length) for index, row in enumerate(rows)]
        tokens = sum(entry.length for entry in entries)
        pool = self._pools[bisect_left(SIZE_CLASSES, tokens)]
        if not pool.by_age:
            # An idle class saves up no turns, but goes next.
            busy = [other.served for other in self._pools if other.by_age]
            pool.served = max(pool.served, min(busy, default=0) - tokens)
        for entry in entries:
            pool.add(entry)
        self.tokens += tokens
        return tokens

    def take(self) -> tuple[Batch, list[Entry[Owner]]]:
        """The next batch, and its entries in the order of its rows. Needs `tokens` above 0."""
        pool = min((pool for pool in self._pools if pool.by_age), key=lambda pool: pool.served)
        oldest = pool.by_age[0]
        fitting = (
            bucket
            for bucket in self._buckets[bisect_left(self._lengths, oldest.length) :]
            if len(oldest.row.markers) <= bucket.markers
        )
        bucket = next(fitting)
        if bucket.fixed:
            plans = [(shape, list(pool.lanes(shape))) for shape in (bucket, *fitting)]
            bucket, lanes = max(plans, key=_tokens_per_cost)
        else:
            lanes = self._worthwhile(pool.lanes(bucket), bucket)
        pool.remove(lanes)
        entries = [entry for lane in lanes for entry in lane]
        tokens = sum(entry.length for entry in entries)
        pool.served += tokens
        self.tokens -= tokens
        return Batch(bucket, [[entry.row for entry in lane] for lane in lanes]), entries

    def drop(self, unwanted: Callable[[Owner], bool]) -> None:
        """Forget the rows of some jobs."""
        self.tokens = 0
        for number, old in enumerate(self._pools):
            pool = self._pools[number] = _Pool()
            pool.served = old.served
            for entry in old.by_age:
                if not entry.taken and not unwanted(entry.owner):
                    pool.add(entry)
                    self.tokens += entry.length

    def _worthwhile(self, offered: Iterator[list[Entry[Owner]]], bucket: Bucket) -> Lanes[Owner]:
        lanes, waste = [next(offered)], 0
        for lane in offered:
            filled = sum([entry.length for entry in lane])
            waste += bucket.length - self._lengths[bisect_left(self._lengths, filled)]
            if waste > CALL_SLOTS:
                break
            lanes.append(lane)
        return lanes


def _tokens_per_cost(plan: tuple[Bucket, Lanes[Owner]]) -> float:
    bucket, lanes = plan
    attention = 1 + bucket.length / 4096  # a slot costs more in a longer lane
    cost = (bucket.length * bucket.lanes + CALL_SLOTS) * attention
    return sum(entry.length for lane in lanes for entry in lane) / cost


def batches(
    rows: Sequence[Row], buckets: Sequence[Bucket]
) -> Iterator[tuple[Batch, list[Entry[None]]]]:
    """Every batch for a list of rows."""
    batcher: Batcher[None] = Batcher(buckets)
    batcher.add(None, rows)
    while batcher.tokens:
        yield batcher.take()
