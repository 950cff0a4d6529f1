"""A reranker's rows in a fast build, and those that leave it unsure again in a finer one.

A sigmoid hides the error of a sure row, and most rows are sure.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from models.graphs.ops import Array
from models.rows import Batch, Bucket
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
            rows = [row for lane in batch.lanes for row in lane]
            bucket, lanes = self._pack({index: rows[index].length for index in unsure.tolist()})
            again = Batch(bucket, [[rows[index] for index in lane] for lane in lanes])
            logits[list(chain(*lanes))] = self._fine(again)
        return logits

    def _pack(self, lengths: dict[int, int]) -> tuple[Bucket, list[list[int]]]:
        """Each row, from the longest, goes in the first lane that has room for it."""
        needed = max(*lengths.values(), min(sum(lengths.values()), _LANE_SLOTS))
        slots = next((each for each in self._lengths if each >= needed), self._lengths[-1])
        lanes: list[list[int]] = []
        rooms: list[int] = []
        for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
            at = next((at for at, room in enumerate(rooms) if room >= lengths[index]), len(lanes))
            if at == len(lanes):
                lanes.append([])
                rooms.append(slots)
            lanes[at].append(index)
            rooms[at] -= lengths[index]
        return Bucket(slots, len(lanes), slots), lanes
