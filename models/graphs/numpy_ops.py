"""The graph operations in NumPy: the fp32 reference that builds are checked against."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from models.graphs.ops import MASKED, Array, Ops

# Abramowitz and Stegun 7.1.26: erf to 1.5e-7. NumPy has none of its own.
_ERF_STEP = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class NumpyOps(Ops[Any]):
    hidden_part: int | None = None

    def weight(self, value: Array) -> Any:
        return value

    def embed(self, table: Array, ids: Any) -> Any:
        return table[ids]

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        return (x.reshape(-1, x.shape[-1]) @ weight.T + bias).reshape(*x.shape[:-1], -1)

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(centred.var(-1, keepdims=True) + epsilon) * scale + bias

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return a @ (b.swapaxes(-1, -2) if transpose_b else b)

    def softmax(self, x: Any) -> Any:
        raised = np.exp(x - x.max(-1, keepdims=True))
        return raised / raised.sum(-1, keepdims=True)

    def gelu(self, x: Any) -> Any:
        z = np.abs(x) * 0.5**0.5
        t = 1 / (1 + _ERF_STEP * z)
        tail = np.exp(-z * z) * 0.5
        series = np.zeros_like(x)
        for term in _ERF_TERMS:
            series += term
            series *= t
        return np.maximum(x, 0) - np.abs(x) * series * tail

    def relu(self, x: Any) -> Any:
        return np.maximum(x, 0)

    def silu(self, x: Any) -> Any:
        return x * (np.tanh(x / 2) + 1) / 2

    def tanh(self, x: Any) -> Any:
        return np.tanh(x)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return x.transpose(order)

    def mirror(self, x: Any) -> Any:
        return x.swapaxes(2, 3)

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        return np.stack([lane.take(at, axis - 1) for lane, at in zip(x, markers, strict=True)])

    def mask(self, segments: Any) -> Any:
        same = segments[:, None, :, None] == segments[:, None, None, :]
        return np.where(same, np.float32(0), np.float32(MASKED))

    def nearby(self, mask: Any, reach: int) -> Any:
        slots = np.arange(mask.shape[-1])
        return mask + (np.abs(slots - slots[:, None]) > reach) * np.float32(MASKED)

    def by_distance(self, x: Any, table: Array) -> Any:
        length, middle = x.shape[2], table.shape[1] // 2
        products = x @ table[:, middle - length : middle + length].swapaxes(-1, -2)
        slots = np.arange(length)
        return products[:, :, slots[:, None], length + slots - slots[:, None]]
