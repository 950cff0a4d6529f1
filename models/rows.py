"""Rows, buckets and batches: what the batcher and the runtimes pass to each other."""

from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

# Token ids travel as the bytes of native int32s: they join and slice fast, and are small.
type Tokens = bytes
TOKEN_BYTES = 4
FIRST_TOKEN = (0,)  # the markers of a row for a sequence head


class Row(NamedTuple):
    """One input of a model. It gives a logit for each marker, or one for each fixed label."""

    tokens: Tokens
    markers: tuple[int, ...]
    second: int  # the position from which the type id is 1

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


# A row from its fields, in a third of the time that `Row` or `Row._make` takes.
row_of: Callable[[tuple[Tokens, tuple[int, ...], int]], Row] = partial(tuple.__new__, Row)


class Bucket(NamedTuple):
    """A shape of model call: up to `lanes` sequences, each of `length` token slots."""

    length: int
    lanes: int
    markers: int  # the most in one lane
    # True: every lane is computed, and rows share lanes, masked from each other.
    # False: each row has a lane, and only those are computed.
    fixed: bool = True

    @property
    def name(self) -> str:
        return f"L{self.length}_B{self.lanes}"

    @property
    def slots(self) -> int:
        return self.length * self.lanes


class Batch(NamedTuple):
    bucket: Bucket
    lanes: list[list[Row]]
    alone: bool = False  # the node has nothing else to run, so this may take every core

    def __reduce__(self) -> tuple[Any, ...]:
        """Columns pickle several times faster than rows."""
        columns = zip(*chain.from_iterable(self.lanes), strict=True)
        return _batch_of, (tuple(self.bucket), list(map(len, self.lanes)), self.alone, *columns)

    @property
    def slots(self) -> int:
        """How many token slots the model computes."""
        return self.bucket.length * (self.bucket.lanes if self.bucket.fixed else len(self.lanes))


def smallest_batch(bucket: Bucket) -> Batch:
    """One row that means nothing, for a call whose answer is not wanted."""
    return Batch(bucket, [[Row(bytes(2 * TOKEN_BYTES), (0,), 2)]])


def _batch_of(bucket: tuple[Any, ...], counts: list[int], alone: bool, *columns: Any) -> Batch:
    rows = map(row_of, zip(*columns, strict=True))
    return Batch(Bucket._make(bucket), [list(islice(rows, count)) for count in counts], alone)
