"""What a call of each bucket costs on this machine."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from models.rows import TOKEN_BYTES, Batch, Bucket, Row
from models.runtimes.base import Stream

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30
_ENOUGH_SECONDS = 0.4


def measure(
    stream: Stream, buckets: Sequence[Bucket], make_way: Callable[[], None] = lambda: None
) -> list[float]:
    """Seconds for a full call of each. Of many buckets three are timed, and a curve gives the rest.

    The curve has a cost for the call, one for each slot, and one for each slot's attention.
    `make_way` runs before each call, off the clock.
    """
    if len(buckets) <= 3:
        return _time(stream, buckets, make_way)
    terms = np.array([[1, each.slots, each.slots * each.length] for each in buckets], float)
    short = [index for index, each in enumerate(buckets) if each.length <= 2 * buckets[0].length]
    long = [index for index, each in enumerate(buckets) if each.length <= 512]
    samples = [
        int(terms[:, 1].argmin()),
        max(short, key=lambda index: (buckets[index].slots, buckets[index].length)),
        max(long, key=buckets.__getitem__),
    ]
    seconds = _time(stream, [buckets[index] for index in samples], make_way)
    costs = np.linalg.lstsq(terms[samples], seconds)[0]
    # Noise can make a term look free, and then the batcher would waste it.
    floors = 0.05 * np.array(seconds) / terms[samples].diagonal()
    return list((terms @ np.maximum(costs, floors)).tolist())


def _time(stream: Stream, buckets: Sequence[Bucket], make_way: Callable[[], None]) -> list[float]:
    """The best of several rounds: other work only ever adds time, as does a shape's first call."""
    best, ends = [math.inf] * len(buckets), time.perf_counter() + _ENOUGH_SECONDS
    for rounds in range(1, _MOST_ROUNDS + 1):
        for index, bucket in enumerate(buckets):
            row = Row(bytes(bucket.length * TOKEN_BYTES), (0,), bucket.length)
            make_way()
            started = time.perf_counter()
            stream(Batch(bucket, [[row]] * bucket.lanes))
            best[index] = min(best[index], time.perf_counter() - started)
        if rounds >= _FEWEST_ROUNDS and time.perf_counter() > ends:
            break
    return best
