"""A checkpoint's files, and the refusal of any that the graphs do not implement."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bucketline.errors import ModelUnavailable
from config.names import DEFAULT_TOKENS, MOST_TOKENS, ModelFamily
from models.architectures import ARCHITECTURES, Architecture, HeadName
from models.cache import content_digest
from models.encoding.pipeline import read_pipeline, tokenizer_files
from models.graphs.ops import Graph
from models.graphs.weights import Weights
from models.heads import gliner2
from models.rules import Config, Rules, refusal, require
from models.saved import SETTINGS_FILES, Saved, is_sequence_model
from models.sources import Files, open_files, read_json

_ENCODER_CONFIG = "encoder_config/config.json"
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_EVERY_BACKBONE: Rules = {
    "quantization_config": (None, [None]),
    "pruned_heads": ({}, [{}]),
    "auto_map": (None, [None, {}]),  # the model's own Python code
    "transformers_weights": (None, [None]),
}


@dataclass(frozen=True)
class Checkpoint:
    source: str
    family: ModelFamily
    folder: Path
    architecture: Architecture
    backbone_config: Config
    head_config: Config
    labels: tuple[str, ...]  # a sequence head's; GLiNER2 takes its labels from each job
    length: int  # the longest row
    small_files: tuple[str, ...]  # the settings and the tokenizer
    weight_files: tuple[str, ...]
    digest: str

    @classmethod
    def open(
        cls,
        source: str,
        family: ModelFamily | None = None,
        cache_dir: Path | None = None,
        max_tokens: int | None = None,
    ) -> Self:
        """Find or download a checkpoint. Without `family`, its files tell which it is.

        The weights are downloaded last, so that a refusal comes soon.
        """
        if cache_dir is None:
            from config.settings import load_settings

            cache_dir = load_settings().cache_dir
        files = open_files(source, cache_dir)
        _refuse_other_formats(files)
        settings_files = ["config.json", *filter(files.has, (_ENCODER_CONFIG, *SETTINGS_FILES))]
        files.fetch(settings_files)
        config = read_json(files.folder / "config.json")
        is_gliner2 = config.get("model_type") == "extractor" or files.has(_ENCODER_CONFIG)
        architecture, backbone_config = _architecture(files, config, is_gliner2)
        labels = Saved.read(files.folder, "classifier").labels
        family = family or ("reranker" if len(labels) == 1 else "classifier")
        if family == "reranker" and len(labels) != 1:
            raise ModelUnavailable(
                f"{'it is a GLiNER2 model' if is_gliner2 else f'num_labels = {len(labels)}'}, "
                "but a reranker gives one logit; name it as a classifier"
            )
        length = _length(backbone_config, Saved.read(files.folder, family), max_tokens)
        small_files = (*settings_files, *tokenizer_files(files))
        files.fetch(small_files)
        weight_files = _weight_files(files)
        files.fetch(weight_files)
        return cls(
            source,
            family,
            files.folder,
            architecture,
            backbone_config,
            config if is_gliner2 else backbone_config,
            labels,
            length,
            small_files,
            weight_files,
            content_digest(files.folder / name for name in (*small_files, *weight_files)),
        )

    @property
    def outputs(self) -> int:
        """The logits for each marker."""
        return len(self.labels) or 1

    def graph(self) -> Graph:
        weights = Weights.open(self.folder / name for name in self.weight_files)
        architecture = self.architecture
        backbone = architecture.backbone(
            weights.under(architecture.prefix), self.backbone_config, self.length
        )
        head = architecture.head(weights, self.head_config)
        if (found := len(head.output.bias)) != self.outputs:
            raise ModelUnavailable(
                f"its weights give {found} logits, and its config {self.outputs}"
            )
        pipeline = read_pipeline(self.folder)
        added = (token["id"] + 1 for token in pipeline["added_tokens"])
        if (tokens := max([len(pipeline["model"]["vocab"]), *added])) > len(backbone.words):
            raise ModelUnavailable(
                f"its tokenizer has {tokens} tokens, and its weights {len(backbone.words)}; "
                "call resize_token_embeddings before training and saving"
            )
        return Graph(backbone, head)


def _refuse_other_formats(files: Files) -> None:
    if files.has("adapter_config.json"):
        raise ModelUnavailable(
            "it is a LoRA adapter (adapter_config.json); merge it into its base model with peft's "
            "merge_and_unload(), and save that and the tokenizer with save_pretrained()"
        )
    if files.has(_WEIGHTS) or files.has(_SHARDS):
        return
    if any(files.folder.glob("*.mlpackage")):
        raise ModelUnavailable("it holds Core ML packages, which only the coreml runtime can use")
    if files.has("pytorch_model.bin") or files.has("pytorch_model.bin.index.json"):
        raise ModelUnavailable(
            "its weights are in pytorch_model.bin, which only PyTorch reads; load it with "
            "from_pretrained() and write safetensors with save_pretrained()"
        )
    raise files.lacks(_WEIGHTS)


def _architecture(files: Files, config: Config, is_gliner2: bool) -> tuple[Architecture, Config]:
    head: HeadName = "gliner2" if is_gliner2 else "sequence"
    if is_gliner2:
        require(config, gliner2.RULES)
        files.fetch([_ENCODER_CONFIG])
        config = read_json(files.folder / _ENCODER_CONFIG)
    types = [model_type for model_type, each in ARCHITECTURES if each == head]
    require(config, {"model_type": (None, types), **_EVERY_BACKBONE})
    if not is_gliner2 and not is_sequence_model(config):
        remedy = "only a ...ForSequenceClassification model has a trained head"
        raise refusal("architectures", config.get("architectures"), "config.json", remedy)
    architecture = ARCHITECTURES[config["model_type"], head]
    return architecture, architecture.settings(config)


def _length(config: Config, saved: Saved, max_tokens: int | None) -> int:
    allowed: int = min(config["max_position_embeddings"], MOST_TOKENS)
    if max_tokens and max_tokens > allowed:
        raise ModelUnavailable(f"max_tokens is {max_tokens}, but it reads at most {allowed}")
    return max_tokens or min(DEFAULT_TOKENS, allowed, saved.max_tokens)


def _weight_files(files: Files) -> tuple[str, ...]:
    if files.has(_WEIGHTS):
        return (_WEIGHTS,)
    files.fetch([_SHARDS])
    if not (shards := read_json(files.folder / _SHARDS).get("weight_map")):
        raise ModelUnavailable(f"{_SHARDS} has no weight_map")
    return tuple(sorted(set(shards.values())))
