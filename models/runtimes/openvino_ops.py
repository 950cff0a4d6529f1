"""The graph operations in OpenVINO's opset, for any number of lanes, slots and markers."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from models.graphs.ops import MASKED, Array, Graph

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # it reports usage on import otherwise

import openvino
import openvino.opset14 as op

__all__ = ["build_model", "openvino"]
_END = 2**31 - 1


def build_model(graph: Graph, precision: str) -> Any:
    inputs = {name: op.parameter([-1, -1], np.int32, name=name) for name in graph.inputs}
    logits = graph.logits(OpenVinoOps(inputs["input_ids"], precision), inputs)
    return openvino.Model([logits], list(inputs.values()))


def _ints(*values: int) -> Any:
    return op.constant(np.array(values, np.int64))


def _scalar(value: float, dtype: Any = np.int64) -> Any:
    return op.constant(np.array(value, dtype))


class OpenVinoOps:
    hidden_part: int | None = 1024  # its products stay in cache: 4% on DeBERTa-v3-large

    def __init__(self, ids: Any, precision: str) -> None:
        self._length = op.gather(op.shape_of(ids), _ints(1), _scalar(0))
        self._table_type = openvino.Type.bf16 if precision == "bf16" else openvino.Type.f32

    def weight(self, value: Array) -> Any:
        return op.constant(np.ascontiguousarray(value), shared_memory=True)

    def embed(self, table: Array, ids: Any) -> Any:
        return op.gather(self.weight(table), ids, _scalar(0))

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        return op.add(op.matmul(x, self.weight(weight), False, True), self.weight(bias))

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        normal = op.mvn(x, _ints(-1), True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normal, self.weight(scale)), self.weight(bias))

    def add(self, a: Any, b: Any) -> Any:
        return op.add(a, b)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return op.matmul(a, b, False, transpose_b)

    def softmax(self, x: Any) -> Any:
        return op.softmax(x, -1)

    def gelu(self, x: Any) -> Any:
        return op.gelu(x, "erf")

    def relu(self, x: Any) -> Any:
        return op.relu(x)

    def tanh(self, x: Any) -> Any:
        return op.tanh(x)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return op.reshape(x, _ints(*shape), special_zero=True)

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return op.transpose(x, _ints(*order))

    def mirror(self, x: Any) -> Any:
        """Only this order of axes has a vector kernel, which is three times as fast."""
        square, heads = [self._length, self._length], x.get_output_partial_shape(0)[1].get_length()
        stacked = op.reshape(x, op.concat([_ints(-1, 1), *square], 0), False)
        mirrored = self.transpose(stacked, (0, 3, 1, 2))
        return op.reshape(mirrored, op.concat([_ints(-1, heads), *square], 0), False)

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        return op.gather(x, markers, _scalar(axis), batch_dims=1)

    def mask(self, segments: Any) -> Any:
        same = op.equal(op.unsqueeze(segments, _ints(1, 3)), op.unsqueeze(segments, _ints(1, 2)))
        return op.select(same, _scalar(0, np.float32), _scalar(MASKED, np.float32))

    def by_distance(self, x: Any, table: Array) -> Any:
        """Reading rows of 2L products as rows of 2L - 1 shifts each by one: no gather is needed."""
        length, middle, step = self._length, _ints(table.shape[1] // 2), _ints(1)
        # OpenVINO would keep a sliced constant in fp32, and round it anew in every call.
        whole = op.constant(table[None], self._table_type)
        near = op.convert(op.slice(whole, middle - length, middle + length, step, _ints(2)), "f32")
        flat = self.reshape(op.matmul(x, near, False, True), (0, 0, -1))  # [B, H, L * 2L]
        shape = op.concat([_ints(0, 0), length, _ints(-1)], 0)
        shifted = op.reshape(op.slice(flat, length, _ints(_END), step, _ints(2)), shape, True)
        return op.slice(shifted, _ints(0), length, step, _ints(3))
