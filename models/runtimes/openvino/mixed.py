"""Graphs in bf16 and fp32. They give each value's type, and OpenVINO is told to change none."""

from typing import Any

import numpy as np

from models.graphs.ops import Array
from models.runtimes.openvino.ops import OpenVinoOps, op, openvino, scalar

_HALF = openvino.Type.bf16


class MixedOps(OpenVinoOps):
    """bf16 in products and attention. fp32 sums and norms take away a third of bf16's error."""

    def __init__(self, ids: Any, precision: str) -> None:
        super().__init__(ids, precision)
        self._halves: dict[str, Any] = {}  # by the name of the fp32 node
        self._only_markers = False  # then so little work is left that all of it is fp32

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        self._only_markers = True
        return super().pick(_full(x), markers, axis)

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        if self._only_markers:
            return self.add(self.matmul(x, self.weight(weight), True), self.weight(bias))
        return op.add(self.matmul(x, self._table(weight), True), self._table(bias))

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        return super().layer_norm(_full(x), scale, bias, epsilon)

    def add(self, a: Any, b: Any) -> Any:
        is_attention = a.get_output_partial_shape(0).rank.get_length() == 4
        return op.add(*map(self._narrow if is_attention else _full, (a, b)))

    def multiply(self, a: Any, b: Any) -> Any:
        return op.multiply(self._narrow(a), self._narrow(b))

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return super().matmul(self._narrow(a), self._narrow(b), transpose_b)

    def _narrow(self, x: Any) -> Any:
        if self._only_markers:
            return _full(x)
        if x.get_output_element_type(0) == _HALF:
            return x
        if x.name not in self._halves:
            # OpenVINO's cast often rounds the wrong way, so Veltkamp's split does the rounding.
            scaled = op.multiply(x, scalar(2**16 + 1, np.float32))
            rounded = op.subtract(scaled, op.subtract(scaled, x))
            self._halves[x.name] = op.convert(rounded, _HALF)
        return self._halves[x.name]


class FeedForwardOps(OpenVinoOps):
    """bf16 only in the feed-forwards, which have two thirds of the products and little error."""

    def __init__(self, ids: Any, precision: str) -> None:
        super().__init__(ids, "fp32")
        self._mixed = MixedOps(ids, precision)

    def for_feed_forward(self) -> MixedOps:
        return self._mixed


def _full(x: Any) -> Any:
    return op.convert(x, "f32") if x.get_output_element_type(0) == _HALF else x
