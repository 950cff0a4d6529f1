"""The graph operations in OpenVINO's opset, for any number of lanes, slots and markers."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from models.graphs.ops import MASKED, Array, Ops

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # it reports usage on import otherwise

import openvino
import openvino.opset14 as op

__all__ = ["OpenVinoOps", "ints", "op", "openvino", "scalar"]
_END = 2**31 - 1
_BLOCKS = 4  # divides the length of every lane but, perhaps, the longest


def ints(*values: int) -> Any:
    return op.constant(np.array(values, np.int64))


def scalar(value: float, dtype: Any = np.int64) -> Any:
    return op.constant(np.array(value, dtype))


class OpenVinoOps(Ops[Any]):
    hidden_part: int | None = 1024  # 4% faster on DeBERTa-v3-large than one product 4,096 wide

    def __init__(self, ids: Any, precision: str) -> None:
        self._length = op.gather(op.shape_of(ids), ints(1), scalar(0))
        self._is_bf16 = precision == "bf16"

    def _table(self, table: Array) -> Any:
        """A constant in the graph's own type. OpenVINO's cast often rounds the wrong way."""
        if not self._is_bf16:
            return self.weight(table)
        from ml_dtypes import bfloat16

        bits = table.astype(bfloat16, order="C").view(np.uint16)
        tensor = openvino.Tensor(openvino.Type.bf16, bits.shape)
        tensor.data.view(np.uint16)[...] = bits
        return op.constant(tensor, shared_memory=True)

    def weight(self, value: Array) -> Any:
        return op.constant(np.ascontiguousarray(value), shared_memory=True)

    def embed(self, table: Array, ids: Any) -> Any:
        return op.convert(op.gather(self._table(table), ids, scalar(0)), "f32")

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        return op.add(op.matmul(x, self.weight(weight), False, True), self.weight(bias))

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        normal = op.mvn(x, ints(-1), True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normal, self.weight(scale)), self.weight(bias))

    def add(self, a: Any, b: Any) -> Any:
        return op.add(a, b)

    def multiply(self, a: Any, b: Any) -> Any:
        return op.multiply(a, b)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return op.matmul(a, b, False, transpose_b)

    def softmax(self, x: Any) -> Any:
        return op.softmax(x, -1)

    def gelu(self, x: Any) -> Any:
        return op.gelu(x, "erf")

    def relu(self, x: Any) -> Any:
        return op.relu(x)

    def silu(self, x: Any) -> Any:
        return op.swish(x)

    def tanh(self, x: Any) -> Any:
        return op.tanh(x)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return op.reshape(x, ints(*shape), special_zero=True)

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return op.transpose(x, ints(*order))

    def mirror(self, x: Any) -> Any:
        """Only this order of axes has a vector kernel, which is three times as fast."""
        square, heads = [self._length, self._length], x.get_output_partial_shape(0)[1].get_length()
        stacked = op.reshape(x, op.concat([ints(-1, 1), *square], 0), False)
        mirrored = self.transpose(stacked, (0, 3, 1, 2))
        return op.reshape(mirrored, op.concat([ints(-1, heads), *square], 0), False)

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        return op.gather(x, markers, scalar(axis), batch_dims=1)

    def mask(self, segments: Any) -> Any:
        same = op.equal(op.unsqueeze(segments, ints(1, 3)), op.unsqueeze(segments, ints(1, 2)))
        return op.select(same, scalar(0, np.float32), scalar(MASKED, np.float32))

    def nearby(self, mask: Any, reach: int) -> Any:
        """Each slot's bounds are found first, in integers: 16-bit floats cannot count this far."""
        slots = op.range(scalar(0), op.squeeze(self._length, ints(0)), scalar(1), "i32")
        down, step = op.unsqueeze(slots, ints(1)), scalar(reach, np.int32)
        far = op.logical_or(op.less(slots, down - step), op.greater(slots, down + step))
        return op.add(mask, op.select(far, scalar(MASKED, np.float32), scalar(0, np.float32)))

    def by_distance(self, x: Any, table: Array) -> Any:
        """Each quarter of a lane meets only the 1.25 L distances in its reach, not all 2L.

        The same quarter of every lane is in one product: small ones are mostly overhead.
        """
        heads, distances, depth = table.shape
        blocks = 1 if distances // 2 % _BLOCKS else _BLOCKS
        length, rows = self._length, self._length / ints(blocks)
        split = op.reshape(x, op.concat([ints(0, heads * blocks), rows, ints(depth)], 0), True)
        stacked = self.reshape(self.transpose(split, (1, 0, 2, 3)), (0, -1, depth))
        products = self.matmul(stacked, self._windows(table, blocks))
        by_lane = op.reshape(products, op.concat([ints(0, -1), rows, rows + length], 0), True)
        skewed = self.transpose(self._skew(by_lane, rows), (1, 0, 2, 3))
        return op.reshape(skewed, op.concat([ints(0, heads), length, length], 0), True)

    def _windows(self, table: Array, blocks: int) -> Any:
        """[H * blocks, D, L + L / blocks]: the distances that each block of a lane can have."""
        heads, distances, depth = table.shape
        middle, whole = ints(distances // 2), self._table(table.transpose(0, 2, 1))
        near = op.slice(whole, middle - self._length, middle + self._length, ints(1), ints(2))
        pieces = self.reshape(near, (heads, depth * 2 * blocks, -1))  # each as long as a block
        numbers = np.arange(depth * 2 * blocks).reshape(depth, -1)
        order = [numbers[:, first : first + blocks + 1] for first in reversed(range(blocks))]
        gathered = op.gather(pieces, op.constant(np.ravel(order)), scalar(1))
        return op.convert(self.reshape(gathered, (heads * blocks, depth, -1)), "f32")

    def _skew(self, products: Any, rows: Any) -> Any:
        """[H, B, rows, rows + L] -> [H, B, rows, L], where row i starts at column rows - i.

        Reading the rows as one number shorter shifts each by one: no gather is needed.
        """
        flat, step = self.reshape(products, (0, 0, -1)), ints(1)
        shape = op.concat([ints(0, 0), rows, ints(-1)], 0)
        shifted = op.reshape(op.slice(flat, rows, ints(_END), step, ints(2)), shape, True)
        return op.slice(shifted, ints(0), self._length, step, ints(3))
