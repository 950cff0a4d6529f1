"""Sequence heads on every backbone, against sentence-transformers and transformers' pipeline."""

import numpy as np
import pytest

from bucketline.errors import InvalidJob, ModelUnavailable
from models.architectures import ARCHITECTURES
from models.checkpoint import Checkpoint
from models.probes import reference_stream, run_rows
from tests.support import checkpoints, coreml_double, oracles
from tests.support.jobs import ANSWER, MMARCO, MXBAI, QUERY, SST2, classify, filler, rerank
from tests.support.oracles import Local

TEXTS = ["", ANSWER, "Die Rückerstattung dauert 5 Tage.  退款需要五天 🙂", filler(40), filler(700)]
RERANK = rerank(documents=TEXTS, raw_scores=True, overflow="truncate")
RANDOM = {
    "bert": ("bert", {"hidden_act": "relu"}),
    "distilbert": ("distilbert", {}),
    "roberta": ("roberta", {}),
    "deberta": ("deberta-v2", {}),
    "modernbert": ("modernbert", {}),
    "modernbert, mean and biases": (
        "modernbert",
        {"classifier_pooling": "mean", "classifier_activation": "silu", "local_rope_theta": 500.0}
        | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
    ),
}


def assert_reranks_alike(local, source, job=RERANK, tolerance=2e-3):
    expected = oracles.reference_logits(source, job)
    assert np.ptp(expected) > 10 * tolerance
    [together] = local.answer(job)
    assert oracles.scores_by_index(together) == pytest.approx(expected, abs=tolerance)
    return expected


def test_every_architecture_is_tested():
    tested = {model_type for model_type, _ in RANDOM.values()} | {"xlm-roberta"}
    assert {model_type for model_type, _ in ARCHITECTURES} == tested


@pytest.mark.parametrize("name", [MMARCO, MXBAI, *RANDOM])
def test_logits_equal_sentence_transformers_alone_and_sharing_a_lane(name, tmp_path, cache_dir):
    model_type, changes = RANDOM.get(name, (None, None))
    source = checkpoints.write(tmp_path / "m", model_type, **changes) if model_type else name
    local = Local(source, "reranker", cache_dir)
    expected = assert_reranks_alike(local, source)
    [shared] = local.answer(RERANK, buckets=[max(local.loaded.buckets)])
    assert oracles.scores_by_index(shared) == pytest.approx(expected, abs=2e-3)
    assert any(len(lane) > 2 for batch in local.batches for lane in batch.lanes)
    for text, logit in zip(TEXTS, expected, strict=True):
        [alone] = local.answer(rerank(documents=[text], raw_scores=True, overflow="truncate"))
        assert oracles.scores_by_index(alone) == [pytest.approx(logit, abs=2e-3)]


@pytest.mark.parametrize("name", RANDOM)
def test_fixed_labels_equal_the_pipeline_on_openvino_numpy_and_core_ml(name, tmp_path, monkeypatch):
    model_type, changes = RANDOM[name]
    problem = "multi_label_classification" if len(name) % 2 else None
    source = checkpoints.write(tmp_path / "m", model_type, 5, problem_type=problem, **changes)
    texts = [*TEXTS[:3], filler(20)]
    jobs = [classify(text, None) for text in texts]
    expected = [pytest.approx(oracles.reference_scores(source, text), abs=5e-4) for text in texts]
    local = Local(source, "classifier", tmp_path, max_tokens=64)
    results = local.answer(*jobs)
    assert [result["scores"]["label"] for result in results] == expected
    assert isinstance(results[0]["results"]["label"], list) == bool(problem)

    rows = [row for batch in local.batches for lane in batch.lanes for row in lane]
    reference = reference_stream(Checkpoint.open(str(source), max_tokens=64).graph(), 64)
    ours, theirs = (run_rows(run, rows, local.loaded.buckets) for run in (reference, local.run))
    assert np.array(ours) == pytest.approx(np.array(theirs), abs=2e-3)

    pytest.importorskip("coremltools")
    coreml_double.install(monkeypatch.setattr)
    coreml_double.spare(monkeypatch.setattr)
    built = Local(source, "classifier", tmp_path, "coreml", max_tokens=64)
    assert [result["scores"]["label"] for result in built.answer(*jobs)] == expected


def test_a_real_classifier_with_only_vocab_txt_equals_the_pipeline(cache_dir):
    local = Local(SST2, "classifier", cache_dir)
    texts = ["A wonderful film.", "Dull, and far too long.", "It is a film.", *TEXTS]
    results = local.answer(*[classify(text, None, overflow="truncate") for text in texts])
    for text, result in zip(texts, results, strict=True):
        [best] = oracles.pipeline(SST2)(text, truncation=True)
        assert result["results"]["label"] == {
            "label": best["label"],
            "confidence": pytest.approx(best["score"], abs=5e-4),
        }
    [late] = local.answer(classify("It is a film. " * 150 + "Dull, awful, bad. " * 99, None))
    assert late["results"]["label"]["label"] == "NEGATIVE"
    with pytest.raises(InvalidJob, match="leave tasks out"):
        local.answer(classify())
    with pytest.raises(InvalidJob, match="tasks: required"):
        Local("toy", "classifier", cache_dir).answer(classify(tasks=None))


@pytest.mark.parametrize(("labels", "problem"), [(1, None), (1, "regression"), (3, "regression")])
def test_one_label_and_regression_are_scored_as_by_the_pipeline(labels, problem, tmp_path):
    source = checkpoints.write(tmp_path / "m", "bert", labels, problem_type=problem)
    [result] = Local(source, "classifier", tmp_path).answer(classify(ANSWER, None))
    expected = oracles.reference_scores(source, ANSWER)
    assert result["scores"]["label"] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("model_type", "allowed", "max_tokens"),
    [
        ("modernbert", 8192, 1100),
        ("bert", 700, 700),
        ("deberta-v2", 512, 131),
        ("roberta", 514, 77),
    ],
)
def test_max_tokens_sets_the_longest_row(model_type, allowed, max_tokens, tmp_path):
    source = checkpoints.write(tmp_path / "m", model_type, max_position_embeddings=allowed)
    assert Checkpoint.open(str(source)).length == 512
    local = Local(source, "reranker", tmp_path, max_tokens=max_tokens)
    oracles.cross_encoder(source).max_seq_length = max_tokens
    documents = [ANSWER, filler(max_tokens // 2), filler(max_tokens)]
    assert_reranks_alike(
        local, source, rerank(QUERY, documents, raw_scores=True, overflow="truncate")
    )
    assert max(batch.bucket.length for batch in local.batches) == max_tokens
    with pytest.raises(
        ModelUnavailable, match=f"max_tokens is {allowed + 1}, but it reads at most"
    ):
        Checkpoint.open(str(source), max_tokens=allowed + 1)
