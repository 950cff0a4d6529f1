"""A checkpoint's own settings are obeyed, or it is refused by name."""

import json

import pytest

from bucketline.errors import ModelUnavailable
from models.checkpoint import Checkpoint
from tests.support import checkpoints, oracles
from tests.support.jobs import ANSWER, SST2, TINYBERT, filler, rerank
from tests.support.oracles import Local

JOB = rerank(documents=[ANSWER, f"{filler(70)} {ANSWER}"], raw_scores=True, overflow="truncate")
MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
PROMPTS = {"prompts": {"web": "Find the passage: "}, "default_prompt_name": "web"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    oracles.cross_encoder(TINYBERT).save_pretrained(str(folder), create_model_card=False)
    return folder


def logits(folder, cache_dir):
    return oracles.scores_by_index(Local(folder, "reranker", cache_dir).answer(JOB)[0])


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (MODEL, PROMPTS),
        (MODULE, {"max_seq_length": 41}),
        (MODULE, {"max_seq_length": 200, "processing_kwargs": {"text": {"max_length": 50}}}),
        (MODULE, {"processing_kwargs": {"common": {"max_length": 60, "truncation": True}}}),
        ("tokenizer_config.json", {"model_max_length": 30}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("config.json", {"layer_norm_eps": 0.1}),
    ],
)
def test_a_setting_changes_the_answer_as_in_sentence_transformers(file, changes, saved, tmp_path):
    folder = checkpoints.copy(saved, tmp_path / "model")
    checkpoints.edit(folder / file, **changes)
    expected = oracles.reference_logits(folder, JOB)
    assert expected != pytest.approx(oracles.reference_logits(TINYBERT, JOB), abs=0.01)
    assert logits(folder, tmp_path) == pytest.approx(expected, abs=2e-3)
    assert Checkpoint.open(str(folder)).digest != Checkpoint.open(str(saved)).digest


def test_sentence_transformers_lower_case_comes_before_the_tokenizers(saved, tmp_path):
    folder = checkpoints.copy(saved, tmp_path / "model")
    checkpoints.edit(folder / "tokenizer_config.json", do_lower_case=False)
    checkpoints.edit(folder / MODULE, do_lower_case=True)
    expected = oracles.reference_logits(folder, JOB)
    assert logits(folder, tmp_path) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (MODEL, {"activation_fn": "torch.nn.modules.activation.Tanh"}, "activation_fn"),
        (MODEL, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (MODEL, PROMPTS | {"prompts": {"web": "a [SEP] "}}, "prompts"),
        (MODULE, {"processing_kwargs": {"text": {"truncation": "only_second"}}}, "truncation"),
        (MODULE, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (MODULE, {"transformer_task": "text-generation"}, "transformer_task"),
        (MODULE, {"modality_config": {"message": {}}}, "modality_config"),
        (MODULE, {"from_a_later_release": 3}, "from_a_later_release"),
        (MODULE, {"max_seq_length": "long"}, "max_seq_length"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"id2label": {"0": "no", "1": "yes"}}, "num_labels = 2"),
        ("config.json", {"id2label": {"1": "yes"}}, "id2label"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("adapter_config.json", {"r": 8}, "merge_and_unload"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    file, changes, named, saved, tmp_path
):
    folder = checkpoints.copy(saved, tmp_path / "model")
    checkpoints.edit(folder / file, **changes)
    with pytest.raises(ModelUnavailable, match=named):
        logits(folder, tmp_path)


def add_a_module(folder):
    dense = {"path": "1_Dense", "type": "sentence_transformers.models.Dense"}
    modules = json.loads((folder / "modules.json").read_bytes())
    (folder / "modules.json").write_text(json.dumps([*modules, dense]))


def add_a_word_to_the_tokenizer_alone(folder):
    grown = type(checkpoints.tokenizer(TINYBERT)).from_pretrained(folder)
    grown.add_tokens(["refundable-ish"])
    grown.save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (add_a_module, "modules = .*Dense"),
        (add_a_word_to_the_tokenizer_alone, "resize_token_embeddings"),
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), "save_pretrained"),
        (lambda at: (at / "model.safetensors").write_text("version https://git-lfs"), "cut short"),
        (lambda at: (at / "tokenizer.json").unlink(), "AutoTokenizer"),
        (lambda at: (at / "tokenizer.json").write_text("{}"), "no vocabulary"),
        (lambda at: (at / "config.json").write_text("{"), "config.json is not JSON"),
    ],
)
def test_files_that_cannot_be_served_say_why(spoil, cause, saved, tmp_path):
    folder = checkpoints.copy(saved, tmp_path / "model")
    spoil(folder)
    with pytest.raises(ModelUnavailable, match=cause):
        logits(folder, tmp_path)


def test_a_fine_tuned_model_with_added_words_in_bfloat16_shards_loads(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder, tokenizer = tmp_path / "model", AutoTokenizer.from_pretrained(TINYBERT)
    model = AutoModelForSequenceClassification.from_pretrained(TINYBERT)
    tokenizer.add_tokens(["refund takes"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="300KB")
    tokenizer.save_pretrained(folder)
    expected = oracles.reference_logits(folder, JOB)
    assert logits(folder, tmp_path) == pytest.approx(expected, abs=2e-3)
    *_, last = shards = sorted(folder.glob("model-*"))
    assert len(shards) > 2
    last.unlink()
    with pytest.raises(ModelUnavailable, match=last.name):
        logits(folder, tmp_path)


def test_files_saved_on_windows_load(tmp_path):
    folder = checkpoints.copy(TINYBERT, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes((Checkpoint.open(SST2).folder / "vocab.txt").read_bytes())
    for file in (folder / "vocab.txt", *folder.glob("*.json")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    expected = oracles.reference_logits(TINYBERT, JOB)
    assert logits(folder, tmp_path) == pytest.approx(expected, abs=2e-3)
