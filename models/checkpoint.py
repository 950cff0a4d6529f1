"""A checkpoint's files, and the refusal of any that the graphs do not implement."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bucketline.errors import ModelUnavailable
from config.names import ModelFamily
from models.cache import content_digest
from models.sources import local_folder, open_files, read_json

MAX_LENGTH = 512
MANIFEST = "bucketline.json"  # marks a Core ML build
_COMMON = ("config.json", "model.safetensors", "tokenizer.json")
_ENCODER_CONFIG = "encoder_config/config.json"

# Each setting: the value that transformers assumes when it is absent, and those implemented.
_BERT: dict[str, tuple[Any, list[Any]]] = {
    "model_type": (None, ["bert"]),
    "architectures": (None, [["BertForSequenceClassification"]]),
    "hidden_act": ("gelu", ["gelu"]),
    "position_embedding_type": ("absolute", ["absolute"]),
    "is_decoder": (False, [False]),
    "type_vocab_size": (2, [2]),
    "pruned_heads": ({}, [{}]),
    "quantization_config": (None, [None]),
}
_DEBERTA: dict[str, tuple[Any, list[Any]]] = {
    "model_type": (None, ["deberta-v2"]),
    "hidden_act": ("gelu", ["gelu"]),
    "relative_attention": (False, [True]),
    "pos_att_type": (None, [["p2c", "c2p"], ["c2p", "p2c"], "p2c|c2p", "c2p|p2c"]),
    "position_biased_input": (True, [False]),
    "norm_rel_ebd": ("none", ["layer_norm", "none"]),
    "type_vocab_size": (0, [0]),
    "conv_kernel_size": (0, [0]),
    "quantization_config": (None, [None]),
}
_GLINER2: dict[str, tuple[Any, list[Any]]] = {
    "architecture": (None, [None, "span", "boundary"]),
    "architecture_version": (1, [1]),
}


@dataclass(frozen=True)
class Checkpoint:
    source: str
    family: ModelFamily
    folder: Path
    config: dict[str, Any]
    encoder: dict[str, Any]  # the transformer's own settings
    length: int  # the longest row
    digest: str

    @classmethod
    def open(
        cls, source: str, family: ModelFamily | None = None, cache_dir: Path | None = None
    ) -> Self:
        """Find or download a checkpoint. Without `family`, its files tell which it is."""
        local = local_folder(source)
        if local and not (local / "model.safetensors").exists() and any(local.glob("*.mlpackage")):
            raise ModelUnavailable(
                "it holds Core ML packages, which only the coreml runtime can use"
            )
        required = (*_COMMON, _ENCODER_CONFIG) if family == "classifier" else _COMMON
        if cache_dir is None:
            from config.settings import load_settings

            cache_dir = load_settings().cache_dir
        files = open_files(source, cache_dir)
        folder = files.folder
        small = ["config.json", *filter(files.has, (_ENCODER_CONFIG, "tokenizer_config.json"))]
        files.fetch([*small, *required[len(_COMMON) :]])

        def digest() -> str:
            files.fetch(_COMMON)
            return content_digest(folder / name for name in (*small, *_COMMON))

        config = read_json(folder / "config.json")
        if family is None:
            family = "classifier" if (folder / _ENCODER_CONFIG).exists() else "reranker"
        if family == "classifier":
            encoder = read_json(folder / _ENCODER_CONFIG)
            width, heads = encoder.get("hidden_size", 0), encoder.get("num_attention_heads", 1)
            sizes = {
                "embedding_size": (width, [width]),
                "attention_head_size": (width // heads, [width // heads]),
            }
            _require(config, _GLINER2)
            _require(encoder, _DEBERTA | sizes)
            return cls(source, family, folder, config, encoder, MAX_LENGTH, digest())
        _require(config, _BERT)
        _require({"num_labels": len(config.get("id2label", "0"))}, {"num_labels": (1, [1])})
        tokenizer_config = folder / "tokenizer_config.json"
        tokenizer = read_json(tokenizer_config) if tokenizer_config.exists() else {}
        _require(tokenizer, {"truncation_side": ("right", ["right"])})
        limits = config.get("max_position_embeddings"), tokenizer.get("model_max_length")
        length = int(min(MAX_LENGTH, *(limit or MAX_LENGTH for limit in limits)))
        return cls(source, family, folder, config, config, length, digest())


def _require(config: Mapping[str, Any], rules: Mapping[str, tuple[Any, list[Any]]]) -> None:
    for name, (default, implemented) in rules.items():
        if (value := config.get(name, default)) not in implemented:
            raise ModelUnavailable(
                f"{name} = {value!r} is not implemented; only {' or '.join(map(repr, implemented))}"
            )
