"""A BERT cross-encoder: embeddings, layers, then the pooler and classifier on `[CLS]`."""

from collections.abc import Mapping

import numpy as np

from bucketline.errors import ModelUnavailable
from models.checkpoint import MAX_LENGTH, Checkpoint
from models.graphs.layers import Layer, Weights
from models.graphs.ops import Ops, T


class CrossEncoder:
    inputs: tuple[str, ...] = ("input_ids", "segment_ids", "position_ids", "markers")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, weights = checkpoint.encoder, Weights(checkpoint, default_epsilon=1e-12)
        self.words, positions, types = (
            weights[f"bert.embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        # One table for both: type 0 at every position, then type 1.
        positions = np.resize(positions, (MAX_LENGTH, positions.shape[1]))
        self.positions = np.concatenate([positions + types[0], positions + types[1]])
        self.norm = weights.norm("bert.embeddings.LayerNorm")
        self.layers = [
            Layer(weights, f"bert.encoder.layer.{n}", config["num_attention_heads"], "", terms=1)
            for n in range(config["num_hidden_layers"])
        ]
        self.pooler = weights.linear("bert.pooler.dense")
        self.classifier = weights.linear("classifier")
        if len(self.classifier.bias) != 1:
            raise ModelUnavailable(
                f"num_labels = {len(self.classifier.bias)} is not implemented; only 1"
            )
        self.multiplies_per_token = sum(layer.multiplies_per_token for layer in self.layers)
        last = self.layers[-1]
        self.last_keys = last.key.weight.reshape(1, last.heads, -1, last.width)  # [1, H, D, W]
        self.last_values = last.value.weight.reshape(self.last_keys.shape)
        self.last_value_bias = last.value.bias.reshape(1, last.heads, 1, -1)

    def logits(self, ops: Ops[T], inputs: Mapping[str, T]) -> T:
        x = ops.embed(self.words, inputs["input_ids"])
        x = self.norm(
            ops, ops.add(x, ops.embed(self.positions, inputs["position_ids"]))
        )  # [B, L, W]
        mask = ops.mask(inputs["segment_ids"])
        for layer in self.layers[:-1]:
            query, key, value = (
                layer.split(ops, part, x) for part in (layer.query, layer.key, layer.value)
            )
            x = layer.finish(ops, x, layer.attend(ops, query, key, value, mask))
        x = self._last_layer(ops, x, inputs["markers"], mask)  # [B, M, W]
        return ops.reshape(self.classifier(ops, ops.tanh(self.pooler(ops, x))), (0, 0))

    def _last_layer(self, ops: Ops[T], x: T, markers: T, mask: T) -> T:
        """Only `[CLS]` is read, so the key and value weights move to its side of the products.

        No slot is projected then. The key's bias drops out of the softmax.
        """
        layer, picked = self.layers[-1], ops.pick(x, markers, 1)
        query = ops.matmul(layer.split(ops, layer.query, picked), ops.weight(self.last_keys))
        slots = ops.reshape(x, (0, 1, -1, layer.width))  # [B, 1, L, W]
        blend = layer.attend(ops, query, slots, slots, ops.pick(mask, markers, 2))  # [B, H, M, W]
        context = ops.matmul(blend, ops.weight(self.last_values), transpose_b=True)
        return layer.finish(ops, picked, ops.add(context, ops.weight(self.last_value_bias)))
