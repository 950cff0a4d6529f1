"""A reranker's rows in a fast build, and those that leave it unsure again in a finer one.

A sigmoid hides the error of a sure row, and most rows are sure.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from models.batcher import Entry, batches
from models.graphs.ops import Array
from models.rows import Batch, Bucket, Row
from models.runtimes.base import Stream

# Past this logit, an error as large as the probes allow moves a score by under 0.013. Errors are
# also largest inside it.
SURE = 3.0
_MOST_UNSURE = 0.4  # of recent rows; with more, the fast pass costs more than it saves
_MEMORY_ROWS = 200
_LANE_SLOTS = 128  # longer lanes cost more attention
_LANE_STEP = 64  # a shape's first call costs as much as several more


def is_mostly_sure(logits: Sequence[Array]) -> bool:
    return bool(np.mean(np.abs(logits) < SURE) < _MOST_UNSURE)


class Refining:
    """A `Stream` for rows that give one logit each."""

    def __init__(self, fast: Stream, fine: Stream, buckets: Sequence[Bucket]) -> None:
        self._fast, self._fine = fast, fine
        lengths = {bucket.length for bucket in buckets}
        self._lengths = sorted({each for each in lengths if not each % _LANE_STEP} | {max(lengths)})
        self._unsure = 0.0

    def __call__(self, batch: Batch) -> Array:
        is_worth_it = self._unsure < _MOST_UNSURE
        logits: Array = (self._fast if is_worth_it else self._fine)(batch)
        unsure = np.flatnonzero(np.abs(logits) < SURE)
        self._unsure += (len(unsure) - self._unsure * len(logits)) / max(len(logits), _MEMORY_ROWS)
        if is_worth_it and len(unsure):
            rows = list(chain.from_iterable(batch.lanes))
            longest_first = sorted(unsure.tolist(), key=lambda index: -rows[index].length)
            again, entries = self._pack([rows[index] for index in longest_first])
            logits[[longest_first[entry.index] for entry in entries]] = self._fine(again)
        return logits

    def _pack(self, rows: list[Row]) -> tuple[Batch, list[Entry[None]]]:
        """One batch, of as many lanes as it takes."""
        needed = max(rows[0].length, min(sum([row.length for row in rows]), _LANE_SLOTS))
        slots = next((each for each in self._lengths if each >= needed), self._lengths[-1])
        [(batch, entries)] = batches(rows, [Bucket(slots, len(rows), slots)])
        return Batch(Bucket(slots, len(batch.lanes), slots), batch.lanes), entries
