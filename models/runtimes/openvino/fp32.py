"""Forms of the operations that pay in fp32, where arithmetic costs more than copying."""

from typing import Any

import numpy as np

from models.graphs.ops import Array
from models.runtimes.openvino.lookups import LookupOps
from models.runtimes.openvino.ops import ints, op, scalar

_BLOCKS = 4  # divides the length of every lane but, perhaps, the longest
_WIDE = 1024  # a narrower GELU is faster inside the product before it


class Fp32Ops(LookupOps):
    def gelu(self, x: Any) -> Any:
        """`maximum` changes no value, and keeps OpenVINO from fusing a wide GELU into a product.

        The fused kernel is slower, and holds another copy of the weights for large batches.
        """
        is_wide = x.get_output_partial_shape(0)[2].get_length() >= _WIDE
        return super().gelu(op.maximum(x, x) if is_wide else x)

    def by_distance(self, x: Any, table: Array) -> Any:
        """Each quarter of a lane meets only the 1.25 L distances in its reach, not all 2L."""
        heads, distances, depth = table.shape
        if distances // 2 % _BLOCKS:
            return super().by_distance(x, table)
        rows = self._length / ints(_BLOCKS)
        near = self._near(table.transpose(0, 2, 1))  # [H, D, 2L]
        pieces = self.reshape(near, (heads, depth * 2 * _BLOCKS, -1))  # each as long as a block
        numbers = np.arange(depth * 2 * _BLOCKS).reshape(depth, -1)
        order = [numbers[:, first : first + _BLOCKS + 1] for first in reversed(range(_BLOCKS))]
        gathered = op.gather(pieces, op.constant(np.ravel(order)), scalar(1))
        windows = self.reshape(gathered, (1, heads * _BLOCKS, depth, -1))
        split = op.reshape(x, op.concat([ints(0, heads * _BLOCKS), rows, ints(depth)], 0), True)
        skewed = self._skew(self.matmul(split, windows), rows)
        return op.reshape(skewed, op.concat([ints(0, heads), self._length, self._length], 0), True)
