"""Which rows run together, and in what order. Pure logic: no threads, clock or I/O."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, takewhile
from typing import NamedTuple, Protocol

from models.rows import TOKEN_BYTES, Batch, Bucket, Row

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
class Entry[Owner]:
    owner: Owner
    index: int  # among its owner's rows
    row: Row
    length: int
    markers: int
    taken: bool = False


type Lanes[Owner] = list[list[Entry[Owner]]]
type _Pattern = tuple[list[int], int, int]  # a lane's rows' lengths, their sum, and how many lanes


class _Pool[Owner]:
    """The waiting rows of one size class, by age and by length."""

    def __init__(self) -> None:
        self.by_age: deque[Entry[Owner]] = deque()
        self.by_length: dict[int, deque[Entry[Owner]]] = defaultdict(deque)
        self.lengths = 0  # bit n - 1 is set while a row of n tokens waits
        self.tokens = 0

    def add(self, entries: Sequence[Entry[Owner]], tokens: int) -> None:
        self.by_age += entries
        self.tokens += tokens
        for entry in entries:
            if not (peers := self.by_length[entry.length]):
                self.lengths |= 1 << entry.length - 1
            peers.append(entry)

    def take(self, patterns: Sequence[_Pattern]) -> Lanes[Owner]:
        by_age, by_length = self.by_age, self.by_length
        lanes: Lanes[Owner] = []
        for lengths, tokens, copies in patterns:
            self.tokens -= tokens * copies
            for _ in range(copies):
                lanes.append(lane := [])
                for length in lengths:
                    lane.append(entry := (peers := by_length[length]).popleft())
                    entry.taken = True
                    if not peers:
                        self.lengths ^= 1 << length - 1
        while by_age and by_age[0].taken:
            by_age.popleft()
        return lanes

    def patterns(self, bucket: Bucket) -> Iterator[_Pattern]:
        """How a bucket's lanes would be filled.

        The oldest row comes first, and then always the longest that fits.
        """
        used: dict[int, int] = {}  # how many rows of each length these lanes hold
        by_length, unused, length = self.by_length, self.lengths, self.by_age[0].length
        slots, lanes, most_markers, is_shared = bucket
        counts_markers = most_markers < slots
        while lanes:
            lane: list[int] = []
            room, markers, longest = slots, most_markers, slots
            copies = 1 if length or counts_markers else lanes
            while length or (length := (unused & (1 << longest) - 1).bit_length()):
                peers, position = by_length[length], used.get(length, 0)
                if counts_markers:
                    if peers[position].markers > markers:
                        longest, length = length - 1, 0
                        continue
                    markers -= peers[position].markers
                used[length] = position = position + 1
                if position == len(peers):
                    unused ^= 1 << length - 1
                    copies = 1
                lane.append(length)
                room -= length
                if room < longest or not is_shared:
                    longest = room if is_shared else 0
                length = 0
            if not lane:
                return
            if copies > 1:
                for each in lane:
                    copies = min(
                        copies, 1 + (len(by_length[each]) - used[each]) // lane.count(each)
                    )
                for each in lane if copies > 1 else ():
                    used[each] += copies - 1
                    if used[each] == len(by_length[each]):
                        unused ^= 1 << each - 1
            lanes -= copies
            yield lane, slots - room, copies


class _Turns[Key]:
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


class Batcher[Owner]:
    """Rows wait here until the model is free.

    The most urgent lines go first. Lines of one priority take equal turns, by tokens, and so do the
    size classes within a line, so that a job waits only behind jobs of about its own size. A batch
    holds its class's oldest row, in the cheapest bucket that fits it, unless waiting rows fill a
    longer one so much better that it runs more tokens for the cost.
    """

    def __init__(self, costs: Mapping[Bucket, float]) -> None:
        self.tokens = 0
        self.use(costs)
        self._lines: dict[int, _Turns[Line]] = defaultdict(_Turns)  # by priority
        self._classes: dict[Line, _Turns[int]] = defaultdict(_Turns)
        self._pools: dict[tuple[Line, int], _Pool[Owner]] = defaultdict(_Pool)

    def use(self, costs: Mapping[Bucket, float]) -> None:
        """The buckets from now on, each with what a full call of it costs."""
        self._costs = costs
        self._is_fixed = all(bucket.fixed for bucket in costs)
        self._most_slots = max(bucket.slots for bucket in costs)
        self._options = lru_cache(512)(self._rank)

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
        entries, tokens = [], 0
        for index, row in enumerate(rows):
            tokens += (length := len(row.tokens) // TOKEN_BYTES)
            entries.append(Entry(owner, index, row, length, len(row.markers)))
        if tokens:
            size = bisect_left(SIZE_CLASSES, tokens)
            self._lines[line.priority].add(line, tokens)
            self._classes[line].add(size, tokens)
            self.tokens += tokens
            self._pools[line, size].add(entries, tokens)
        return tokens

    def take(self, share: float = math.inf) -> tuple[Batch, list[Entry[Owner]]]:
        """The next batch, and its entries in the order of its rows. Needs `tokens` above 0.

        Tokens past `share` count for nothing, as when another stream would run them sooner.
        """
        line = self.next_line()
        size = self._classes[line].next()
        pool = self._pools[line, size]
        waiting = pool.tokens
        bucket, patterns = self._plan(pool, int(min(share, waiting, self._most_slots)))
        lanes = pool.take(patterns)
        entries, tokens = list(chain.from_iterable(lanes)), waiting - pool.tokens
        self._lines[line.priority].serve(line, tokens)
        self._classes[line].serve(size, tokens)
        self.tokens -= tokens
        return Batch(bucket, [[entry.row for entry in lane] for lane in lanes]), entries

    def drop(self, unwanted: Callable[[Owner], bool]) -> None:
        """Forget the rows of some jobs."""
        for (line, size), old in list(self._pools.items()):
            pool = self._pools[line, size] = _Pool()
            kept = [each for each in old.by_age if not each.taken and not unwanted(each.owner)]
            pool.add(kept, sum([entry.length for entry in kept]))
            if dropped := old.tokens - pool.tokens:
                self._lines[line.priority].remove(line, dropped)
                self._classes[line].remove(size, dropped)
                self.tokens -= dropped

    def _plan(self, pool: _Pool[Owner], wanted: int) -> tuple[Bucket, list[_Pattern]]:
        oldest = pool.by_age[0]
        wanted = max(wanted, oldest.length)
        options = self._options(oldest.length, wanted)
        fitting = (option for option in options if oldest.markers <= option[2].markers)
        if not self._is_fixed:
            # A lane costs the same whatever it holds, so rows that fit a cheaper bucket stay.
            cost, bucket = min((cost / bucket.lanes, bucket) for _, cost, bucket in fitting)
            cheaper = (each for each, full in self._costs.items() if full / each.lanes < cost)
            shorter = max(
                (each.length for each in cheaper if each.length < bucket.length), default=0
            )
            patterns = pool.patterns(bucket)
            return bucket, [next(patterns), *takewhile(lambda each: each[1] > shorter, patterns)]
        best = 0.0
        for promise, cost, bucket in fitting:
            if best >= promise * _GOOD_ENOUGH:
                break
            filled, tokens, reach = [], 0, bucket.slots
            for pattern in pool.patterns(bucket):
                _, held, copies = pattern
                if (reach := reach - (bucket.length - held) * copies) <= best * cost:
                    break  # with every other lane full, it would still lose
                filled.append(pattern)
                tokens += held * copies
            if (worth := min(tokens, wanted) / cost) > best:
                best, plan = worth, (bucket, filled)
        return plan

    def _rank(self, length: int, tokens: int) -> list[tuple[float, float, Bucket]]:
        """The buckets for a row, best first by the tokens they could run for their cost."""
        fitting = (each for each in self._costs.items() if each[0].length >= length)
        ranked = [(min(bucket.slots, tokens) / cost, cost, bucket) for bucket, cost in fitting]
        return sorted(ranked, reverse=True)


def batches(
    rows: Sequence[Row], buckets: Sequence[Bucket]
) -> Iterator[tuple[Batch, list[Entry[None]]]]:
    """Every batch for a list of rows, where nothing has been timed."""
    batcher: Batcher[None] = Batcher({bucket: bucket.slots for bucket in buckets})
    batcher.add(None, rows)
    while batcher.tokens:
        yield batcher.take()
