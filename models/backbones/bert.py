"""BERT, and those that differ from it in names and positions: RoBERTa, XLM-R and DistilBERT."""

from collections.abc import Mapping

import numpy as np

from models.graphs.inputs import by_position_id
from models.graphs.layers import ACTIVATIONS, Layer, LayerNames, attend
from models.graphs.ops import Ops
from models.graphs.weights import Weights
from models.rules import Config, Rules, require

BERT_LAYER = LayerNames()
DISTILBERT_LAYER = LayerNames(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    mix="attention.out_lin",
    mix_norm="sa_layer_norm",
    expand="ffn.lin1",
    contract="ffn.lin2",
    norm="output_layer_norm",
)
_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
_RULES: Rules = {
    "hidden_act": ("gelu", ACTIVATIONS),
    "position_embedding_type": ("absolute", ["absolute"]),
    "is_decoder": (False, [False]),
}


def settings(config: Config) -> Config:
    require(config, _RULES)
    return {**_DEFAULTS, **config, "first_position": 0, "has_types": True}


def roberta_settings(config: Config) -> Config:
    """Its positions count from one past the padding token's id."""
    known, first = settings(config), config.get("pad_token_id", 1) + 1
    longest = known["max_position_embeddings"] - first
    return {**known, "first_position": first, "max_position_embeddings": longest}


def distilbert_settings(config: Config) -> Config:
    require(config, {"activation": ("gelu", ACTIVATIONS)})
    return {
        **settings(config),
        "hidden_size": config.get("dim", 768),
        "num_hidden_layers": config.get("n_layers", 6),
        "num_attention_heads": config.get("n_heads", 12),
        "hidden_act": config.get("activation", "gelu"),
        "layer_norm_eps": 1e-12,
        "has_types": False,
    }


class Bert:
    inputs: tuple[str, ...] = ("input_ids", "segment_ids", "position_ids", "markers")

    def __init__(
        self, weights: Weights, config: Config, length: int, names: LayerNames = BERT_LAYER
    ) -> None:
        self.words = weights["embeddings.word_embeddings.weight"]
        positions = weights["embeddings.position_embeddings.weight"][config["first_position"] :]
        types = np.zeros((1, 1), np.float32)
        if config["has_types"]:
            types = weights["embeddings.token_type_embeddings.weight"][:2]
        self.positions = by_position_id(positions + types[0], positions + types[-1], length)
        self.norm = weights.norm("embeddings.LayerNorm", config)
        self.layers = [
            Layer(weights.under(f"{names.layers}.{number}"), config, names, terms=1)
            for number in range(config["num_hidden_layers"])
        ]
        self.multiplies_per_token = sum(layer.multiplies_per_token for layer in self.layers)
        last = self.layers[-1]
        self.last_keys = last.key.weight.reshape(1, last.heads, -1, last.width)  # [1, H, D, W]
        self.last_values = last.value.weight.reshape(self.last_keys.shape)
        self.last_value_bias = last.value.bias.reshape(1, last.heads, 1, -1)

    def __call__[T](self, ops: Ops[T], inputs: Mapping[str, T]) -> T:
        x = ops.embed(self.words, inputs["input_ids"])
        x = ops.add(x, ops.embed(self.positions, inputs["position_ids"]))
        x = self.norm(ops, x)  # [B, L, W]
        mask = ops.mask(inputs["segment_ids"])
        for layer in self.layers[:-1]:
            query, key, value = (
                layer.split(ops, part, x) for part in (layer.query, layer.key, layer.value)
            )
            x = layer.finish(ops, x, attend(ops, query, key, value, mask))
        return self._last_layer(ops, x, inputs["markers"], mask)

    def _last_layer[T](self, ops: Ops[T], x: T, markers: T, mask: T) -> T:
        """Only `[CLS]` is read, so the key and value weights move to its side of the products.

        No slot is projected then. The key's bias drops out of the softmax.
        """
        layer, picked = self.layers[-1], ops.pick(x, markers, 1)
        query = ops.matmul(layer.split(ops, layer.query, picked), ops.weight(self.last_keys))
        slots = ops.reshape(x, (0, 1, -1, layer.width))  # [B, 1, L, W]
        blend = attend(ops, query, slots, slots, ops.pick(mask, markers, 2))  # [B, H, M, W]
        context = ops.matmul(blend, ops.weight(self.last_values), transpose_b=True)
        return layer.finish(ops, picked, ops.add(context, ops.weight(self.last_value_bias)))
