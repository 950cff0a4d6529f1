"""DeBERTa-v2 and v3, whose attention scores have terms for the distance between two slots."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from models.graphs.layers import ACTIVATIONS, Layer, LayerNames, attend
from models.graphs.numpy_ops import NumpyOps
from models.graphs.ops import Array, Ops
from models.graphs.weights import Linear, Weights
from models.rules import Config, Rules, require

SCORE_TERMS = 3
_NAMES = LayerNames(
    query="attention.self.query_proj",
    key="attention.self.key_proj",
    value="attention.self.value_proj",
)
_DEFAULTS = {
    "hidden_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 24,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "pooler_hidden_act": "gelu",
    "layer_norm_eps": 1e-7,
}
_RULES: Rules = {
    "hidden_act": ("gelu", ACTIVATIONS),
    "pooler_hidden_act": ("gelu", ACTIVATIONS),
    "relative_attention": (False, [True]),
    "pos_att_type": (None, [["p2c", "c2p"], ["c2p", "p2c"], "p2c|c2p", "c2p|p2c"]),
    "position_biased_input": (True, [False]),
    "norm_rel_ebd": ("none", ["layer_norm", "none"]),
    "type_vocab_size": (0, [0]),
    "conv_kernel_size": (0, [0]),
}


def settings(config: Config) -> Config:
    known = {**_DEFAULTS, **config}
    width, depth = known["hidden_size"], known["hidden_size"] // known["num_attention_heads"]
    sizes = {"embedding_size": (width, [width]), "attention_head_size": (depth, [depth])}
    require(config, {**_RULES, **sizes})
    return known


class DisentangledLayer(Layer):
    """Scores are content to content, plus content to position and position to content.

    The position projections depend on no input, so they are folded into tables by distance.
    """

    def __init__(self, weights: Weights, config: Config, by_distance: Array) -> None:
        super().__init__(weights, config, _NAMES, terms=SCORE_TERMS)
        key, query = self.key, self.query
        if not config.get("share_att_key", False):
            key = weights.linear("attention.self.pos_key_proj")
            query = weights.linear("attention.self.pos_query_proj").scaled(self.scale)
        # by_distance[N + d] embeds query position - key position = d, for d in -N..N.
        self.position_keys = self._table(key, by_distance[:0:-1])
        self.position_queries = self._table(query, by_distance[:-1])

    def _table(self, projection: Linear, embeddings: Array) -> Array:
        return np.ascontiguousarray(self.split(NumpyOps(), projection, embeddings[None])[0])

    def __call__[T](self, ops: Ops[T], x: T, mask: T, markers: T | None = None) -> T:
        """With `markers`, only their slots are carried on."""
        query, key, value = (
            self.split(ops, part, x) for part in (self.query, self.key, self.value)
        )
        from_keys = ops.mirror(ops.by_distance(key, self.position_queries))
        bias = ops.add(ops.add(ops.by_distance(query, self.position_keys), from_keys), mask)
        if markers is not None:
            x = ops.pick(x, markers, 1)
            query, bias = ops.pick(query, markers, 2), ops.pick(bias, markers, 2)
        return self.finish(ops, x, attend(ops, query, key, value, bias))


class Deberta:
    inputs: tuple[str, ...] = ("input_ids", "segment_ids", "markers")

    def __init__(self, weights: Weights, config: Config, length: int) -> None:
        self.words = weights["embeddings.word_embeddings.weight"]
        self.norm = weights.norm("embeddings.LayerNorm", config)
        relative = weights["encoder.rel_embeddings.weight"]
        if config.get("norm_rel_ebd") == "layer_norm":
            relative = weights.norm("encoder.LayerNorm", config)(NumpyOps(), relative)
        by_distance = relative[_embedding_rows(config, length)]
        self.layers = [
            DisentangledLayer(weights.under(f"{_NAMES.layers}.{number}"), config, by_distance)
            for number in range(config["num_hidden_layers"])
        ]
        self.multiplies_per_token = sum(layer.multiplies_per_token for layer in self.layers)

    def __call__[T](self, ops: Ops[T], inputs: Mapping[str, T]) -> T:
        x = self.norm(ops, ops.embed(self.words, inputs["input_ids"]))  # [B, L, W]
        mask = ops.mask(inputs["segment_ids"])
        for layer in self.layers[:-1]:
            x = layer(ops, x, mask)
        return self.layers[-1](ops, x, mask, inputs["markers"])


def _embedding_rows(config: Config, length: int) -> NDArray[np.int64]:
    """The relative embedding's row for each distance in -length..length."""
    reach = config.get("max_relative_positions", -1)
    reach = reach if reach > 0 else config["max_position_embeddings"]
    distances = np.arange(-length, length + 1)
    if (span := config.get("position_buckets", -1)) > 0:
        # Far distances share rows on a log scale. float32, because the reference rounds in it.
        near = span // 2
        ratio = np.maximum(np.abs(distances), near).astype(np.float32) / np.float32(near)
        steps = np.log(ratio) / np.log(np.float32((reach - 1) / near)) * np.float32(near - 1)
        far = (np.ceil(steps).astype(np.int64) + near) * np.sign(distances)
        distances, reach = np.where(np.abs(distances) <= near, distances, far), span
    return np.asarray(np.clip(distances + reach, 0, 2 * reach - 1), np.int64)
