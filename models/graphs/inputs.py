"""A batch as a graph's input arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.graphs.ops import Array
from models.rows import Batch

Inputs = Mapping[str, NDArray[np.int32]]
_NAMES = ("input_ids", "segment_ids", "position_ids", "type_ids")
_COUNTING = np.arange(4096, dtype=np.int32)


class Layout:
    """Where each row's slots and markers stand. Padding is segment 0, and sees only itself."""

    def __init__(self, batch: Batch, all_markers: bool) -> None:
        """Without `all_markers`, the marker axis is only about as long as the batch needs."""
        bucket = batch.bucket
        lanes = bucket.lanes if bucket.fixed else len(batch.lanes)
        ids, segments, positions, types = np.zeros((4, lanes, bucket.length), np.int32)
        markers: list[int] = []
        counts = []
        for number, lane in enumerate(batch.lanes):
            start, before = 0, len(markers)
            for segment, row in enumerate(lane, 1):
                end = start + row.length
                ids[number, start:end] = np.frombuffer(row.tokens, np.int32)
                segments[number, start:end] = segment
                positions[number, start:end] = _COUNTING[: end - start]
                types[number, start + row.second : end] = 1
                markers += [start + marker for marker in row.markers]
                start = end
            counts.append(len(markers) - before)
        width = bucket.markers if all_markers else _in_steps(max(counts))
        counts += [0] * (lanes - len(counts))
        self._used = _COUNTING[:width] < np.array(counts)[:, None]
        at = np.zeros((lanes, width), np.int32)
        at[self._used] = markers
        self.inputs: Inputs = dict(zip(_NAMES, (ids, segments, positions, types), strict=True)) | {
            "markers": at
        }

    def read(self, logits: NDArray[Any]) -> Array:
        """From the graph's output to the logits of all rows, end to end."""
        return np.asarray(logits[self._used], np.float32)


def _in_steps(markers: int) -> int:
    """Rounded up to 4, 8, 16, 24, 32, 48, 64, 96 and so on: each new shape costs kernels."""
    step = 4 if markers <= 4 else max(8, 1 << (markers - 1).bit_length() >> 2)
    return -(-markers // step) * step
