"""A checkpoint's tokenizer as transformers would load it, in the form of `tokenizer.json`.

That file is not the last word: each of transformers' tokenizer classes sets its own normalizer and
pre-tokenizer, from `tokenizer_config.json`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bucketline.errors import ModelUnavailable
from models.rules import Config, refusal, require
from models.sources import Files, read_json, read_optional

type Pipeline = dict[str, Any]
_WHOLE, _WORDS, _CONFIG = "tokenizer.json", "vocab.txt", "tokenizer_config.json"
_BESIDE_WORDS = ("added_tokens.json", "special_tokens_map.json")
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")
}
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False}


def tokenizer_files(files: Files) -> list[str]:
    """Also refuses, from the settings files alone, a class of tokenizer that is not implemented."""
    _class_name(files.folder)
    if files.has(_WHOLE):
        return [_WHOLE]
    if files.has(_WORDS):
        return [_WORDS, *filter(files.has, _BESIDE_WORDS)]
    raise files.lacks(
        f"{_WHOLE} or {_WORDS}; write one with "
        "AutoTokenizer.from_pretrained(...).save_pretrained(...)"
    )


def read_pipeline(folder: Path, lowercase: bool = False) -> Pipeline:
    """With one more key, `has_types`: whether the model is given the template's type ids."""
    config, kind = read_optional(folder / _CONFIG), _class_name(folder)
    if (folder / _WHOLE).exists():
        pipeline: Pipeline = read_json(folder / _WHOLE)
        if not isinstance(pipeline.get("model"), dict) or "vocab" not in pipeline["model"]:
            raise ModelUnavailable(f"{_WHOLE} has no vocabulary")
        require(pipeline["model"], {"dropout": (None, [None, 0])}, _WHOLE)
    elif _CLASSES[kind] is _bert:
        config = config | read_optional(folder / "special_tokens_map.json")
        pipeline = _from_words(folder, _BERT_TOKENS | config)
    else:
        raise refusal("tokenizer_class", kind, _CONFIG, f"that one needs {_WHOLE}")
    pipeline["added_tokens"] = _added_tokens(pipeline, config)
    pipeline |= _CLASSES[kind](config, pipeline)
    if lowercase and not any(stage["type"] == "Lowercase" for stage in _normalizers(pipeline)):
        stages = [{"type": "Lowercase"}, *_normalizers(pipeline)]
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": stages}
    usual = ["token_type_ids"] if kind in ("bert", "electra", "debertav2", "unnamed") else []
    return pipeline | {"has_types": "token_type_ids" in config.get("model_input_names", usual)}


def _class_name(folder: Path) -> str:
    config, model = read_optional(folder / _CONFIG), read_optional(folder / "config.json")
    require(config, {"auto_map": (None, [None, {}])}, _CONFIG)
    named = config.get("tokenizer_class") or model.get("tokenizer_class")
    model_type = str(model.get("model_type")).replace("-", "").replace("distilbert", "bert")
    if not named or model_type == "modernbert":  # transformers distrusts the name in those
        return model_type if model_type in _CLASSES else "unnamed"
    kind = str(named).lower().removesuffix("fast").removesuffix("tokenizer")
    if kind not in _CLASSES:
        raise refusal("tokenizer_class", named, _CONFIG)
    return kind


def _from_words(folder: Path, config: Config) -> Pipeline:
    try:
        lines = (folder / _WORDS).read_bytes().decode("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise ModelUnavailable(f"{_WORDS} is not UTF-8") from None
    vocab = {line.rstrip(): number for number, line in enumerate(lines)}
    added = read_optional(folder / "added_tokens.json")
    names = {name: _content(config[name]) for name in _BERT_TOKENS}
    ids = vocab | added
    if missing := {names[f"{each}_token"] for each in ("unk", "cls", "sep")} - ids.keys():
        raise ModelUnavailable(f"{_WORDS} has no {min(missing)}")
    control = {name: ids[name] for name in names.values() if name in ids}
    return {
        "added_tokens": [
            {"id": number, "content": content, "special": content in control}
            for content, number in (added | control).items()
        ],
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": names["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            **{
                each: [names[f"{each}_token"], ids[names[f"{each}_token"]]]
                for each in ("cls", "sep")
            },
        },
    }


def _added_tokens(pipeline: Pipeline, config: Config) -> list[dict[str, Any]]:
    tokens = {token["id"]: token for token in pipeline.get("added_tokens") or ()}
    tokens |= {int(at): token for at, token in config.get("added_tokens_decoder", {}).items()}
    control = set(_named_tokens(config))
    added = []
    for number, token in sorted(tokens.items()):
        special = token.get("special", False) or token["content"] in control
        added.append(
            _FLAGS | {"normalized": not special} | token | {"id": number, "special": special}
        )
    return added


def _named_tokens(config: Config) -> Iterator[str]:
    for name, value in config.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            yield _content(value)
        elif name in ("extra_special_tokens", "additional_special_tokens") and value:
            yield from map(_content, value.values() if isinstance(value, dict) else value)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _normalizers(pipeline: Pipeline) -> list[Any]:
    normalizer = pipeline.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _character_map(pipeline: Pipeline) -> Any:
    return next((stage for stage in _normalizers(pipeline) if stage["type"] == "Precompiled"), None)


def _metaspace(config: Config, otherwise: str) -> Any:
    scheme = "always" if config.get("add_prefix_space", True) else otherwise
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}


def _bert(config: Config, pipeline: Pipeline) -> Pipeline:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _roberta(config: Config, pipeline: Pipeline) -> Pipeline:
    prefixed = bool(config.get("add_prefix_space"))
    splitter = {"type": "ByteLevel", "add_prefix_space": prefixed, "trim_offsets": True}
    return {"normalizer": None, "pre_tokenizer": splitter}


def _xlm_roberta(config: Config, pipeline: Pipeline) -> Pipeline:
    splitters = [{"type": "WhitespaceSplit"}, _metaspace(config, "never")]
    return {
        "normalizer": _character_map(pipeline),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
    }


def _deberta(config: Config, pipeline: Pipeline) -> Pipeline:
    def to_space(pattern: str) -> Any:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}

    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    stages: list[Any] = [{"type": "Lowercase"}] if config.get("do_lower_case") else []
    if character_map := _character_map(pipeline):
        stages += [character_map, strip, to_space(" {2,}")]
    else:
        stages += [to_space(r"\s{2,}|[\n\r\t]"), {"type": "NFC"}, strip]
    marks = (
        [{"type": "Punctuation", "behavior": "Isolated"}] if config.get("split_by_punct") else []
    )
    return {
        "normalizer": {"type": "Sequence", "normalizers": stages},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*marks, _metaspace(config, "first")],
        },
    }


def _as_saved(config: Config, pipeline: Pipeline) -> Pipeline:
    return {}


_CLASSES: dict[str, Callable[[Config, Pipeline], Pipeline]] = {
    **dict.fromkeys(("bert", "distilbert", "electra"), _bert),
    "roberta": _roberta,
    "xlmroberta": _xlm_roberta,
    "debertav2": _deberta,
    **dict.fromkeys(("pretrained", "tokenizersbackend", "unnamed"), _as_saved),
}
