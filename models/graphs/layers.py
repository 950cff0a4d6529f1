"""The parts of a transformer layer that backbones share."""

from typing import NamedTuple

import numpy as np

from models.graphs.ops import Ops
from models.graphs.weights import Linear, Weights
from models.rules import Config

ACTIVATIONS = ["gelu", "relu", "silu", "tanh"]  # transformers' names, and those of `Ops`


def activate[T](ops: Ops[T], name: str, x: T) -> T:
    activated: T = getattr(ops, name)(x)
    return activated


def split_heads[T](ops: Ops[T], x: T, heads: int, width: int) -> T:
    """[B, L, W] -> [B, H, L, D]"""
    return ops.transpose(ops.reshape(x, (0, 0, heads, width // heads)), (0, 2, 1, 3))


def merge_heads[T](ops: Ops[T], context: T, width: int) -> T:
    """[B, H, L, D] -> [B, L, W]"""
    return ops.reshape(ops.transpose(context, (0, 2, 1, 3)), (0, 0, width))


def attend[T](ops: Ops[T], query: T, key: T, value: T, bias: T) -> T:
    scores = ops.add(ops.matmul(query, key, transpose_b=True), bias)
    return ops.matmul(ops.softmax(scores), value)


class LayerNames(NamedTuple):
    """Where a layer's weights are. The defaults are BERT's."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    mix: str = "attention.output.dense"
    mix_norm: str = "attention.output.LayerNorm"
    expand: str = "intermediate.dense"
    contract: str = "output.dense"
    norm: str = "output.LayerNorm"


class Layer:
    """A layer with a norm after each half, but for how its attention scores come about."""

    def __init__(self, weights: Weights, config: Config, names: LayerNames, terms: int) -> None:
        query, self.key, self.value = map(weights.linear, (names.query, names.key, names.value))
        self.heads, self.width = config["num_attention_heads"], len(query.bias)
        self.scale = (terms * self.width / self.heads) ** -0.5
        self.query = query.scaled(self.scale)
        self.mix, self.mix_norm = weights.linear(names.mix), weights.norm(names.mix_norm, config)
        self.expand, self.contract = weights.linear(names.expand), weights.linear(names.contract)
        self.activation, self.norm = config["hidden_act"], weights.norm(names.norm, config)
        self.multiplies_per_token = 4 * self.width**2 + 2 * self.expand.weight.size

    def split[T](self, ops: Ops[T], project: Linear, x: T) -> T:
        return split_heads(ops, project(ops, x), self.heads, self.width)

    def finish[T](self, ops: Ops[T], x: T, context: T) -> T:
        """From the heads' context [B, H, L, D] to the layer's output [B, L, W]."""
        x = self.mix_norm(ops, ops.add(self.mix(ops, merge_heads(ops, context, self.width)), x))
        total, inner = x, ops.for_feed_forward()
        for expand, contract in self._feed_forwards(ops.hidden_part):
            hidden = activate(inner, self.activation, expand(inner, x))
            total = inner.add(contract(inner, hidden), total)
        return self.norm(ops, total)

    def _feed_forwards(self, part: int | None) -> list[tuple[Linear, Linear]]:
        """Narrower feed-forwards whose outputs add up to this layer's."""
        expand, contract = self.expand, self.contract
        count = len(expand.bias) // part if part else 1
        if count < 2:
            return [(expand, contract)]
        columns = np.array_split(contract.weight, count, axis=1)
        return [
            (rows, Linear(each, contract.bias / np.float32(count)))
            for rows, each in zip(expand.parts(count), columns, strict=True)
        ]
