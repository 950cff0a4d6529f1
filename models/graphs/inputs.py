"""A batch as a graph's input arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from config.names import DEFAULT_TOKENS, MOST_TOKENS
from models.graphs.ops import Array
from models.rows import TOKEN_BYTES, Batch

_NAMES = ("input_ids", "segment_ids", "position_ids")
_COUNTING = np.arange(2 * MOST_TOKENS, dtype=np.int32)
_COUNTED = _COUNTING.tobytes()
_ONE = [number.tobytes() for number in _COUNTING[:MOST_TOKENS]]  # each number as one token


def _type_step(longest: int) -> int:
    return max(longest, DEFAULT_TOKENS)


def by_position_id(first: Array, second: Array, longest: int) -> Array:
    """One table from two by position, for the type ids 0 and 1."""
    shape = _type_step(longest), first.shape[1]
    return np.concatenate([np.resize(first, shape), np.resize(second, shape)])


class Layout:
    """Where each row's slots and markers stand. Padding is segment 0, and sees only itself.

    A position id is the position in the row, plus `_type_step` where the type id is 1.
    """

    def __init__(self, batch: Batch, longest: int, all_markers: bool) -> None:
        """`longest` is the longest row that the graph was made for.

        Without `all_markers`, the marker axis is only about as long as the batch needs.
        """
        bucket, step = batch.bucket, _type_step(longest) * TOKEN_BYTES
        lanes = bucket.lanes if bucket.fixed else len(batch.lanes)
        ids, segments, positions = parts = [bytearray() for _ in _NAMES]
        markers: list[int] = []
        counts = []
        for lane in [*batch.lanes, *[[]] * (lanes - len(batch.lanes))]:
            start, before = 0, len(markers)
            for segment, (tokens, at, second) in enumerate(lane, 1):
                length = len(tokens) // TOKEN_BYTES
                ids += tokens
                segments += _ONE[segment] * length
                split = second * TOKEN_BYTES
                positions += _COUNTED[: min(split, len(tokens))]
                positions += _COUNTED[step + split : step + len(tokens)]
                markers += [start + marker for marker in at]
                start += length
            counts.append(len(markers) - before)
            for part in parts:
                part += _ONE[0] * (bucket.length - start)
        width = bucket.markers if all_markers else _in_steps(max(counts))
        self._used = _COUNTING[:width] < np.array(counts)[:, None]
        self.inputs = {
            name: np.frombuffer(part, np.int32).reshape(lanes, -1)
            for name, part in zip(_NAMES, parts, strict=True)
        }
        self.inputs["markers"] = np.zeros((lanes, width), np.int32)
        self.inputs["markers"][self._used] = markers

    def read(self, logits: NDArray[Any]) -> Array:
        """From the graph's output to the logits of all rows, end to end."""
        return np.asarray(logits.reshape(*self._used.shape, -1)[self._used], np.float32).ravel()


def _in_steps(markers: int) -> int:
    """Rounded up to 4, 8, 16, 24, 32, 48, 64, 96 and so on: each new shape costs kernels."""
    step = 4 if markers <= 4 else max(8, 1 << (markers - 1).bit_length() >> 2)
    return -(-markers // step) * step
