"""Weights by name, and the parts of a transformer layer that BERT and DeBERTa share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import safe_open

from bucketline.errors import ModelUnavailable
from models.checkpoint import Checkpoint
from models.graphs.ops import Array, Ops, T


@dataclass(frozen=True)
class Linear:
    weight: Array
    bias: Array

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.weight, self.bias)

    def scaled(self, factor: float) -> "Linear":
        return Linear(self.weight * np.float32(factor), self.bias * np.float32(factor))


@dataclass(frozen=True)
class Norm:
    scale: Array
    bias: Array
    epsilon: float

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, self.scale, self.bias, self.epsilon)


class Weights:
    def __init__(self, checkpoint: Checkpoint, default_epsilon: float) -> None:
        # It teaches NumPy bfloat16, in which some checkpoints are saved, and is slow to import.
        import ml_dtypes  # noqa: F401

        file: Any = safe_open(checkpoint.folder / "model.safetensors", "np")
        self._file = file
        self._epsilon = checkpoint.encoder.get("layer_norm_eps", default_epsilon)
        self.names = set(self._file.keys())

    def __getitem__(self, name: str) -> Array:
        if name not in self.names:
            raise ModelUnavailable(f"model.safetensors has no {name}")
        return np.asarray(self._file.get_tensor(name), np.float32)

    def linear(self, name: str) -> Linear:
        return Linear(self[f"{name}.weight"], self[f"{name}.bias"])

    def norm(self, name: str) -> Norm:
        return Norm(self[f"{name}.weight"], self[f"{name}.bias"], self._epsilon)


class Layer:
    """All of a layer but how its attention scores come about."""

    def __init__(self, weights: Weights, name: str, heads: int, suffix: str, terms: int) -> None:
        query, self.key, self.value = (
            weights.linear(f"{name}.attention.self.{part}{suffix}")
            for part in ("query", "key", "value")
        )
        self.heads, self.width = heads, len(query.bias)
        self.scale = (terms * self.width / heads) ** -0.5
        self.query = query.scaled(self.scale)
        self.mix = weights.linear(f"{name}.attention.output.dense")
        self.mix_norm = weights.norm(f"{name}.attention.output.LayerNorm")
        self.expand = weights.linear(f"{name}.intermediate.dense")
        self.contract = weights.linear(f"{name}.output.dense")
        self.norm = weights.norm(f"{name}.output.LayerNorm")
        self.multiplies_per_token = 4 * self.width**2 + 2 * self.expand.weight.size

    def split(self, ops: Ops[T], project: Callable[[Ops[T], T], T], x: T) -> T:
        """[B, L, W] -> [B, H, L, D]"""
        shape = (0, 0, self.heads, self.width // self.heads)
        return ops.transpose(ops.reshape(project(ops, x), shape), (0, 2, 1, 3))

    def attend(self, ops: Ops[T], query: T, key: T, value: T, bias: T) -> T:
        scores = ops.add(ops.matmul(query, key, transpose_b=True), bias)
        return ops.matmul(ops.softmax(scores), value)

    def finish(self, ops: Ops[T], x: T, context: T) -> T:
        """From the heads' context [B, H, L, D] to the layer's output [B, L, W]."""
        merged = ops.reshape(ops.transpose(context, (0, 2, 1, 3)), (0, 0, self.width))
        x = self.mix_norm(ops, ops.add(self.mix(ops, merged), x))
        total = x
        for expand, contract in self._feed_forwards(ops.hidden_part):
            total = ops.add(contract(ops, ops.gelu(expand(ops, x))), total)
        return self.norm(ops, total)

    def _feed_forwards(self, part: int | None) -> list[tuple[Linear, Linear]]:
        """Narrower feed-forwards whose outputs add up to this layer's."""
        expand, contract = self.expand, self.contract
        count = len(expand.bias) // part if part else 1
        if count < 2:
            return [(expand, contract)]
        return [
            (Linear(rows, bias), Linear(columns, contract.bias / np.float32(count)))
            for rows, bias, columns in zip(
                np.array_split(expand.weight, count),
                np.array_split(expand.bias, count),
                np.array_split(contract.weight, count, axis=1),
                strict=True,
            )
        ]
