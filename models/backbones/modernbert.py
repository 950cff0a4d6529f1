"""ModernBERT: norms first, rotary positions, a gated feed-forward, and mostly local attention."""

from collections.abc import Mapping

import numpy as np

from models.graphs.inputs import by_position_id
from models.graphs.layers import ACTIVATIONS, activate, attend, merge_heads, split_heads
from models.graphs.ops import Array, Ops
from models.graphs.weights import Weights
from models.rules import Config, Rules, require

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "local_attention": 128,
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "classifier_pooling": "cls",
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
}
_RULES: Rules = {
    "hidden_activation": ("gelu", ACTIVATIONS),
    "classifier_activation": ("gelu", ACTIVATIONS),
    "classifier_pooling": ("cls", ["cls", "mean"]),
    "rope_scaling": (None, [None]),
    "is_causal": (False, [False]),
}


def settings(config: Config) -> Config:
    known = {**_DEFAULTS, **config}
    depth = known["hidden_size"] // known["num_attention_heads"]
    require(config, {**_RULES, "head_dim": (depth, [depth])})
    thetas = {
        _FULL: config.get("global_rope_theta", 160_000),
        _SLIDING: config.get("local_rope_theta", 10_000),
    }
    for kind in thetas:
        rope = (config.get("rope_parameters") or {}).get(kind) or {}
        require(rope, {"rope_type": ("default", ["default"])})
        thetas[kind] = rope.get("rope_theta", thetas[kind]) or thetas[_FULL]
    every = config.get("global_attn_every_n_layers", 3)
    usual = [_SLIDING if number % every else _FULL for number in range(known["num_hidden_layers"])]
    return known | {
        "layer_types": config.get("layer_types") or usual,
        "layer_norm_eps": config.get("norm_eps", 1e-5),
        "thetas": thetas,
    }


class _Layer:
    def __init__(self, weights: Weights, config: Config, number: int) -> None:
        self.kind, self.activation = config["layer_types"][number], config["hidden_activation"]
        self.heads, self.width = config["num_attention_heads"], config["hidden_size"]
        depth = self.width // self.heads
        self.attention_norm = weights.norm("attn_norm", config) if number else None
        query, self.key, self.value = weights.linear("attn.Wqkv", config["attention_bias"]).parts(3)
        self.query = query.scaled(depth**-0.5)
        self.mix = weights.linear("attn.Wo", config["attention_bias"])
        self.norm = weights.norm("mlp_norm", config)
        self.expand, self.gate = weights.linear("mlp.Wi", config["mlp_bias"]).parts(2)
        self.contract = weights.linear("mlp.Wo", config["mlp_bias"])
        self.multiplies_per_token = 4 * self.width**2 + 3 * self.expand.weight.size
        # A product with this turns (a, b), the halves of a head, into (-b, a).
        self.quarter_turn = np.kron([[0, 1], [-1, 0]], np.eye(depth // 2)).astype(np.float32)

    def __call__[T](self, ops: Ops[T], x: T, mask: T, cos: T, sin: T, markers: T | None) -> T:
        """With `markers`, only their slots are carried on."""
        normal = self.attention_norm(ops, x) if self.attention_norm else x
        query, key, value = (
            split_heads(ops, part(ops, normal), self.heads, self.width)
            for part in (self.query, self.key, self.value)
        )
        turn = ops.weight(self.quarter_turn)
        query, key = (
            ops.add(ops.multiply(each, cos), ops.multiply(ops.matmul(each, turn), sin))
            for each in (query, key)
        )
        if markers is not None:
            x = ops.pick(x, markers, 1)
            query, mask = ops.pick(query, markers, 2), ops.pick(mask, markers, 2)
        context = merge_heads(ops, attend(ops, query, key, value, mask), self.width)
        x = ops.add(self.mix(ops, context), x)
        normal, inner = self.norm(ops, x), ops.for_feed_forward()
        hidden = activate(inner, self.activation, self.expand(inner, normal))
        return inner.add(self.contract(inner, inner.multiply(hidden, self.gate(inner, normal))), x)


class ModernBert:
    inputs: tuple[str, ...] = ("input_ids", "segment_ids", "position_ids", "markers")

    def __init__(self, weights: Weights, config: Config, length: int) -> None:
        self.words = weights["embeddings.tok_embeddings.weight"]
        self.norm = weights.norm("embeddings.norm", config)
        self.layers = [
            _Layer(weights.under(f"layers.{number}"), config, number)
            for number in range(config["num_hidden_layers"])
        ]
        self.final_norm = weights.norm("final_norm", config)
        self.multiplies_per_token = sum(layer.multiplies_per_token for layer in self.layers)
        self.reach = config["local_attention"] // 2
        self.takes_mean = config["classifier_pooling"] == "mean"
        self.depth = config["hidden_size"] // config["num_attention_heads"]
        self.turns = {
            layer.kind: _cos_and_sin(config["thetas"][layer.kind], self.depth, length)
            for layer in self.layers
        }

    def __call__[T](self, ops: Ops[T], inputs: Mapping[str, T]) -> T:
        x = self.norm(ops, ops.embed(self.words, inputs["input_ids"]))  # [B, L, W]
        markers, mask = inputs["markers"], ops.mask(inputs["segment_ids"])
        masks = {
            kind: mask if kind == _FULL else ops.nearby(mask, self.reach) for kind in self.turns
        }
        turns = {
            kind: [
                ops.reshape(ops.embed(table, inputs["position_ids"]), (0, 1, -1, self.depth))
                for table in tables
            ]
            for kind, tables in self.turns.items()
        }
        for layer in self.layers:
            narrows = layer is self.layers[-1] and not self.takes_mean
            cos, sin = turns[layer.kind]
            x = layer(ops, x, masks[layer.kind], cos, sin, markers if narrows else None)
        x = self.final_norm(ops, x)
        if not self.takes_mean:
            return x
        # The softmax of a marker's line of the mask weighs each slot of its row equally.
        shares = ops.softmax(ops.pick(mask, markers, 2))  # [B, 1, M, L]
        width = self.words.shape[1]
        return merge_heads(ops, ops.matmul(shares, ops.reshape(x, (0, 1, -1, width))), width)


def _cos_and_sin(theta: float, depth: int, length: int) -> list[Array]:
    """By position id. float32, because the reference rounds in it."""
    rates = 1 / np.float32(theta) ** (np.arange(0, depth, 2, dtype=np.float32) / depth)
    angles = np.tile(np.arange(length, dtype=np.float32)[:, None] * rates, 2)
    return [by_position_id(table, table, length) for table in (np.cos(angles), np.sin(angles))]
