"""A GLiNER2 classifier: a DeBERTa-v2/v3 encoder, then a two-layer MLP on each label's marker."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.checkpoint import Checkpoint
from models.graphs.layers import Layer, Linear, Weights
from models.graphs.numpy_ops import NumpyOps
from models.graphs.ops import Array, Ops, T


class DisentangledLayer(Layer):
    """Scores are content to content, plus content to position and position to content.

    The position projections depend on no input, so they are folded into tables by distance.
    """

    def __init__(
        self, weights: Weights, name: str, config: Mapping[str, Any], by_distance: Array
    ) -> None:
        super().__init__(weights, name, config["num_attention_heads"], "_proj", terms=3)
        key, query = self.key, self.query
        if not config.get("share_att_key", False):
            key = weights.linear(f"{name}.attention.self.pos_key_proj")
            query = weights.linear(f"{name}.attention.self.pos_query_proj").scaled(self.scale)
        # by_distance[N + d] embeds query position - key position = d, for d in -N..N.
        self.position_keys = self._table(key, by_distance[:0:-1])
        self.position_queries = self._table(query, by_distance[:-1])

    def _table(self, projection: Linear, embeddings: Array) -> Array:
        return np.ascontiguousarray(self.split(NumpyOps(), projection, embeddings[None])[0])

    def __call__(self, ops: Ops[T], x: T, mask: T, markers: T | None = None) -> T:
        """With `markers`, only their slots are carried on."""
        query, key, value = (
            self.split(ops, part, x) for part in (self.query, self.key, self.value)
        )
        from_keys = ops.mirror(ops.by_distance(key, self.position_queries))
        bias = ops.add(ops.add(ops.by_distance(query, self.position_keys), from_keys), mask)
        if markers is not None:
            x = ops.pick(x, markers, 1)
            query, bias = ops.pick(query, markers, 2), ops.pick(bias, markers, 2)
        return self.finish(ops, x, self.attend(ops, query, key, value, bias))


class Gliner2:
    inputs: tuple[str, ...] = ("input_ids", "segment_ids", "markers")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, weights = checkpoint.encoder, Weights(checkpoint, default_epsilon=1e-7)
        self.words = weights["encoder.embeddings.word_embeddings.weight"]
        self.norm = weights.norm("encoder.embeddings.LayerNorm")
        relative = weights["encoder.encoder.rel_embeddings.weight"]
        if config.get("norm_rel_ebd") == "layer_norm":
            relative = weights.norm("encoder.encoder.LayerNorm")(NumpyOps(), relative)
        by_distance = relative[_embedding_rows(config, checkpoint.length)]
        self.layers = [
            DisentangledLayer(weights, f"encoder.encoder.layer.{n}", config, by_distance)
            for n in range(config["num_hidden_layers"])
        ]
        self.hidden = weights.linear("classifier.0")
        # A `boundary` head has a temperature, and may have a dropout that takes a number.
        output = weights.linear(f"classifier.{3 if 'classifier.3.bias' in weights.names else 2}")
        is_boundary = checkpoint.config.get("architecture") == "boundary"
        boundary = (checkpoint.config.get("boundary_head") or {}) if is_boundary else {}
        self.output = output.scaled(1 / boundary.get("classification_temperature", 1.0))
        self.multiplies_per_token = sum(layer.multiplies_per_token for layer in self.layers)

    def logits(self, ops: Ops[T], inputs: Mapping[str, T]) -> T:
        x = self.norm(ops, ops.embed(self.words, inputs["input_ids"]))  # [B, L, W]
        mask = ops.mask(inputs["segment_ids"])
        for layer in self.layers[:-1]:
            x = layer(ops, x, mask)
        x = self.layers[-1](ops, x, mask, inputs["markers"])  # [B, M, W]
        return ops.reshape(self.output(ops, ops.relu(self.hidden(ops, x))), (0, 0))


def _embedding_rows(config: Mapping[str, Any], length: int) -> NDArray[np.int64]:
    """The relative embedding's row for each distance in -length..length."""
    reach = config.get("max_relative_positions", -1)
    reach = reach if reach > 0 else config.get("max_position_embeddings", 512)
    distances = np.arange(-length, length + 1)
    if (span := config.get("position_buckets", -1)) > 0:
        # Far distances share rows on a log scale. float32, because the reference rounds in it.
        near = span // 2
        ratio = np.maximum(np.abs(distances), near).astype(np.float32) / np.float32(near)
        steps = np.log(ratio) / np.log(np.float32((reach - 1) / near)) * np.float32(near - 1)
        far = (np.ceil(steps).astype(np.int64) + near) * np.sign(distances)
        distances, reach = np.where(np.abs(distances) <= near, distances, far), span
    return np.asarray(np.clip(distances + reach, 0, 2 * reach - 1), np.int64)
