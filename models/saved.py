"""What transformers and sentence-transformers saved about a model's input and output.

Each setting is obeyed, is known to change no answer, or is refused by name.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from bucketline.errors import ModelUnavailable
from config.names import MOST_TOKENS, ModelFamily
from models.rules import Config, Rules, refusal, require
from models.sources import read_json, read_optional

_TOKENIZER, _MODULES = "tokenizer_config.json", "modules.json"
_MODEL, _MODULE = "config_sentence_transformers.json", "sentence_bert_config.json"
_CHAT_TEMPLATE = "chat_template.jinja"
SETTINGS_FILES = (_TOKENIZER, _MODULES, _MODEL, _MODULE, _CHAT_TEMPLATE)

_PROBLEMS = [None, "single_label_classification", "multi_label_classification", "regression"]
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "logits"}}
_MODULE_RULES: Rules = {
    "transformer_task": ("sequence-classification", ["sequence-classification"]),
    "modality_config": (_TEXT_ONLY, [_TEXT_ONLY]),
    "module_output_name": ("scores", ["scores"]),
}
_MODULE_OBEYED = {"max_seq_length", "do_lower_case", "processing_kwargs"}
# `CrossEncoder.predict` gives the same scores whatever these say.
_MODULE_IDLE = {"unpad_inputs", "query_length", "document_length", "query_expansion"}
_CALL_IDLE = {"padding", "pad_to_multiple_of", "return_tensors"}


@dataclass(frozen=True)
class Saved:
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    max_tokens: int = MOST_TOKENS
    prompt: str = ""  # goes before each query
    lowercase: bool = False

    @classmethod
    def read(cls, folder: Path, family: ModelFamily) -> Self:
        """As transformers' pipeline reads a classifier, and `CrossEncoder` a reranker."""
        config = read_optional(folder / "config.json")
        if not is_sequence_model(config):
            return cls()  # gliner2 saves nothing that it applies to text
        tokenizer = read_optional(folder / _TOKENIZER)
        require(config, {"problem_type": (None, _PROBLEMS)})
        require(tokenizer, {"truncation_side": ("right", ["right"])}, _TOKENIZER)
        longest = _length(tokenizer, "model_max_length", _TOKENIZER) or MOST_TOKENS
        saved = cls(_labels(config), config.get("problem_type"), longest)
        return saved._as_cross_encoder(folder, config, tokenizer) if family == "reranker" else saved

    def _as_cross_encoder(self, folder: Path, config: Config, tokenizer: Config) -> Self:
        model, module = read_optional(folder / _MODEL), read_optional(folder / _MODULE)
        if (folder / _MODULES).exists() and model.get("model_type") == "CrossEncoder":
            _require_one_module(read_json(folder / _MODULES, list))
        else:
            model = module = {}  # that library reads neither file then
        if "modality_config" not in module and (
            tokenizer.get("chat_template") or (folder / _CHAT_TEMPLATE).exists()
        ):
            raise ModelUnavailable("its tokenizer has a chat_template, which is not implemented")
        _require_plain_activation(model, config)
        require(module, _MODULE_RULES, _MODULE)
        for name in sorted(module.keys() - _MODULE_RULES.keys() - _MODULE_OBEYED - _MODULE_IDLE):
            if module[name]:
                raise refusal(name, module[name], _MODULE)
        return replace(
            self,
            max_tokens=_length(_call_options(module), "max_length", _MODULE)
            or _length(module, "max_seq_length", _MODULE)
            or self.max_tokens,
            prompt=_prompt(model),
            lowercase=bool(module.get("do_lower_case")),
        )


def is_sequence_model(config: Config) -> bool:
    names = config.get("architectures") or ()
    return any(str(name).endswith("ForSequenceClassification") for name in names)


def _labels(config: Config) -> tuple[str, ...]:
    named = config.get("id2label") or {
        str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))
    }
    numbers = list(map(str, range(len(named))))
    if set(named) != set(numbers) or len(set(map(str, named.values()))) < len(named):
        raise refusal("id2label", named, "config.json", "give each id from 0 a name of its own")
    return tuple(str(named[number]) for number in numbers)


def _length(config: Config, name: str, file: str) -> int | None:
    if (value := config.get(name)) is None:
        return None
    if not isinstance(value, int | float) or value < 8:
        raise refusal(name, value, file, "only a number from 8")
    return int(min(value, MOST_TOKENS))


def _require_one_module(modules: list[Any]) -> None:
    found = [(str(module.get("type")), module.get("path")) for module in modules]
    if [
        (name.startswith("sentence_transformers.") and name.rpartition(".")[2], path)
        for name, path in found
    ] != [("Transformer", "")]:
        names = [name.rpartition(".")[2] for name, _ in found]
        raise refusal("modules", names, _MODULES, "only one Transformer, at the top of the folder")


def _require_plain_activation(model: Config, config: Config) -> None:
    """A job picks between these two for itself, with `raw_scores`."""
    saved = (
        (model.get("activation_fn"), _MODEL),
        ((config.get("sentence_transformers") or {}).get("activation_fn"), "config.json"),
        (config.get("sbert_ce_default_activation_function"), "config.json"),
    )
    name, file = next((each for each in saved if each[0]), ("Sigmoid", ""))
    if str(name).rpartition(".")[2] not in ("Identity", "Sigmoid"):
        raise refusal("activation_fn", name, file, "only Identity or Sigmoid")


def _call_options(module: Config) -> Config:
    """What sentence-transformers passes to the tokenizer in each call."""
    groups = module.get("processing_kwargs") or {}
    options = {**(groups.get("text") or {}), **(groups.get("common") or {})}
    for name, value in options.items():
        usual = name == "truncation" and value in (True, "longest_first")
        if not (usual or name == "max_length" or name in _CALL_IDLE):
            raise refusal(f"processing_kwargs: {name}", value, _MODULE)
    return options


def _prompt(model: Config) -> str:
    name, prompts = model.get("default_prompt_name"), model.get("prompts") or {}
    if name is not None and name not in prompts:
        raise refusal("default_prompt_name", name, _MODEL, "it is not among the prompts")
    return prompts.get(name) or ""
