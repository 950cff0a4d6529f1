"""Our graphs against the reference libraries, in fp32."""

import json
import shutil

import numpy as np
import pytest
import torch

from bucketline.errors import ModelUnavailable
from models.checkpoint import Checkpoint
from models.probes import Probes, reference_stream, run_rows
from models.rows import Batch, Bucket
from models.runtimes.openvino import build_model
from models.runtimes.openvino.buckets import FINE_LENGTHS, LENGTHS
from models.runtimes.openvino.ops import openvino
from models.sources import TOY_CLASSIFIER
from tests.support import oracles
from tests.support.jobs import ANSWER, MINILM, QUERY, TINYBERT, classify, filler, rerank
from tests.support.oracles import Local

LABELS = ["billing", "login", "shipping", "bug"]
EVERY_FORM = {
    "plain": LABELS,
    "described": {"positive": "happy", "negative": "angry"},
    "several": {"labels": LABELS, "multi_label": True, "cls_threshold": 0.0},
    "none over": {"labels": LABELS, "multi_label": True, "cls_threshold": 1},
    "top": {"labels": LABELS, "multi_label": True, "cls_threshold": 0.0, "top_k": 2},
    "sigmoid": {"labels": LABELS, "class_act": "sigmoid", "top_k": 2},
    "softmax": {"labels": LABELS, "multi_label": True, "class_act": "softmax"},
    "taught": {"labels": {"bug": "broken"}, "prompt": "which?", "examples": [["it fails", "bug"]]},
}
VARIANTS = {
    "span": ({}, {}),
    "boundary": (
        {"architecture": "boundary", "boundary_head": {"classification_temperature": 1.7}},
        {},
    ),
    "boundary without dropout": (
        {"architecture": "boundary", "boundary_head": {"dropout": 0.0}},
        {},
    ),
    "wide feed-forward": ({}, {"intermediate_size": 3100}),
    "unshared": (
        {},
        {
            "share_att_key": False,
            "position_buckets": -1,
            "max_relative_positions": 40,
            "norm_rel_ebd": "none",
        },
    ),
}


@pytest.fixture(scope="module", params=VARIANTS)
def random_checkpoint(request, tmp_path_factory):
    """Weights large enough that attention is sharp, and a wrong position term shows."""
    from gliner2 import AutoExtractor, ExtractorConfig
    from transformers import DebertaV2Config

    config, changes = VARIANTS[request.param]
    toy = oracles.gliner2(TOY_CLASSIFIER)
    encoder = DebertaV2Config(
        **toy.encoder.config.to_dict() | {"initializer_range": 0.15} | changes
    )
    torch.manual_seed(0)
    model = AutoExtractor.from_config(
        ExtractorConfig(model_name="test", **config),
        encoder_config=encoder,
        tokenizer=toy.processor.tokenizer,
    )
    for name, weight in model.named_parameters():
        if name.endswith("bias") or name.startswith("classifier"):
            weight.data.normal_(0, 0.15)
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(str(folder))
    return folder


def test_classification_equals_gliner2_at_every_length_alone_and_batched(
    random_checkpoint, cache_dir
):
    local = Local(random_checkpoint, "classifier", cache_dir)
    tasks = {"t": {"labels": ["bug", "login"], "multi_label": True, "cls_threshold": 0.0}}
    jobs = [classify("my " * (length - 18), tasks) for length in LENGTHS]
    jobs += [classify(filler(n, n), tasks, overflow="error") for n in (5, 20, 45, 70)]
    jobs += [classify("", EVERY_FORM), classify("Je n'ai pas reçu 包裹!", EVERY_FORM)]
    alone = [local.answer(job)[0] for job in jobs]
    assert {batch.bucket.length for batch in local.batches} >= set(LENGTHS)
    for job, single, batched in zip(jobs, alone, local.answer(*jobs), strict=True):
        for result in (single, batched):
            oracles.assert_classified_alike(result, random_checkpoint, job, 1e-4)


@pytest.mark.parametrize("name", [TINYBERT, MINILM])
def test_rerank_equals_sentence_transformers(name, cache_dir):
    local = Local(name, "reranker", cache_dir)
    documents = [
        "",
        ANSWER,
        *(f"{filler(n, n)} {ANSWER}" for n in (3, 9, 20, 45, 100, 200, 330, 700)),
    ]
    jobs = [
        rerank(query, documents, raw_scores=True, overflow="truncate")
        for query in (QUERY, filler(500))
    ]
    for job, result in zip(jobs, local.answer(*jobs), strict=True):
        assert oracles.scores_by_index(result) == pytest.approx(
            oracles.reference_logits(name, job), abs=2e-4
        )
    assert any(len(lane) > 1 for batch in local.batches for lane in batch.lanes)


def test_a_pair_is_not_the_same_as_a_joined_string(cache_dir):
    reference = oracles.cross_encoder(TINYBERT)
    paired = reference.tokenizer(QUERY, ANSWER, return_tensors="pt")
    joined = reference.tokenizer(f"{QUERY} [SEP] {ANSWER}", return_tensors="pt")
    assert paired["input_ids"].tolist() == joined["input_ids"].tolist()
    right, wrong = (reference.model(**inputs).logits.item() for inputs in (paired, joined))
    [ours] = Local(TINYBERT, "reranker", cache_dir).answer(
        rerank(documents=[ANSWER], raw_scores=True)
    )
    assert abs(right - wrong) > 1
    assert oracles.scores_by_index(ours) == [pytest.approx(right, abs=2e-4)]


@pytest.mark.parametrize("source", [TINYBERT, "toy"])
def test_the_numpy_reference_equals_openvino(source, cache_dir):
    checkpoint = Checkpoint.open(source)
    graph, local = checkpoint.graph(), Local(source, checkpoint.family, cache_dir)
    rows = Probes.compute(checkpoint, graph).rows[:30]
    ours, theirs = (
        run_rows(run, rows, local.loaded.buckets)
        for run in (reference_stream(graph, 512), local.run)
    )
    assert np.concatenate(ours) == pytest.approx(np.concatenate(theirs), abs=2e-4)


def test_a_row_scores_the_same_in_a_lane_of_any_length(random_checkpoint, cache_dir):
    local = Local(random_checkpoint, "classifier", cache_dir)
    local.answer(classify("my card was lost", {"t": LABELS}))
    [[row]] = local.batches[0].lanes
    expected = local.run(local.batches[0])
    build = local.choice.record.build
    [stream] = build.load(build.functions[0], "CPU")
    for length in FINE_LENGTHS:
        copies = length // row.length
        got = stream(Batch(Bucket(length, 1, length), [[row] * copies]))
        assert got == pytest.approx(np.tile(expected, copies), abs=1e-4), length


def test_in_fp32_no_wide_product_takes_in_its_gelu():
    """Such a kernel copies its weights once more, which is 800 MB of a node with Decide."""
    model = build_model(Checkpoint.open(MINILM).graph(), "fp32")
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    holders = {
        node.rt_info["layerType"].astype(str)
        for node in compiled.get_runtime_model().get_ops()
        if "Gelu" in node.rt_info["originalLayersNames"].astype(str)
    }
    assert holders
    assert "FullyConnected" not in holders


@pytest.mark.parametrize(
    ("source", "file", "setting", "value"),
    [
        ("toy", "config.json", "architecture", "grid"),
        ("toy", "encoder_config/config.json", "model_type", "modernbert"),
        ("toy", "encoder_config/config.json", "conv_kernel_size", 3),
        ("toy", "encoder_config/config.json", "pos_att_type", ["c2p"]),
        ("toy", "encoder_config/config.json", "position_biased_input", True),
        ("toy", "encoder_config/config.json", "embedding_size", 32),
        (TINYBERT, "config.json", "model_type", "qwen3"),
        (TINYBERT, "config.json", "hidden_act", "gelu_new"),
        (TINYBERT, "config.json", "position_embedding_type", "relative_key"),
        (TINYBERT, "config.json", "architectures", ["BertModel"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(source, file, setting, value, tmp_path):
    folder = shutil.copytree(Checkpoint.open(source).folder, tmp_path / "model")
    (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | {setting: value})
    )
    with pytest.raises(ModelUnavailable, match=f"^{setting} = .* is not implemented"):
        Checkpoint.open(str(folder))
