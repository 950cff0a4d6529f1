import random
import threading

import numpy as np
import pytest

from benchmarks.rig import until
from config.names import MMARCO
from models import machine
from models.checkpoint import Checkpoint
from models.probes import Probes, _encoder, languages_read, reference_stream, run_rows
from models.rows import Batch, Bucket, Row
from models.runtimes import openvino as runtime
from models.runtimes.base import Verdict
from models.runtimes.openvino.buckets import buckets_for
from models.runtimes.openvino.ops import openvino
from models.runtimes.refining import SURE, Refining
from models.sources import TOY_CLASSIFIER
from tests.support import checkpoints, oracles
from tests.support.jobs import ANSWER, MINILM, TINYBERT, classify, filler, rerank
from tests.support.oracles import Local

HAS_BF16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def test_probes_are_unsure_and_notice_small_errors():
    checkpoint = Checkpoint.open(TINYBERT)
    graph = checkpoint.graph()
    probes, exact = Probes.compute(checkpoint, graph), reference_stream(graph, 512)
    assert sum(abs(logit) < 2 for [logit] in probes.logits) >= 10
    assert max(row.length for row in probes.rows) > 256
    buckets, few = buckets_for(checkpoint, is_fp32=False), probes.for_bucket(Bucket(512, 4, 512))
    assert few.examine(exact, buckets)[:2] == (None, None)
    off = few.examine(lambda batch: exact(batch) + 0.04, buckets)
    assert "0.025" in off.stray
    assert off.error == pytest.approx(0.01, abs=0.001)
    assert "NaN" in few.examine(lambda batch: exact(batch) * np.nan, buckets).fault


@pytest.mark.parametrize("name", [TINYBERT, MINILM])
def test_auto_keeps_scores_within_the_tolerance(name, cache_dir):
    words = ANSWER.split()
    job = rerank(
        documents=[" ".join([filler(n % 7, n), *words[n % 5 : 3 + n % 8]]) for n in range(80)]
    )
    [result] = Local(name, "reranker", cache_dir, precision="auto").answer(job)
    expected = 1 / (1 + np.exp(-oracles.reference_logits(name, job)))
    assert sum((expected > 0.1) & (expected < 0.9)) >= 5
    assert oracles.scores_by_index(result) == pytest.approx(expected, abs=0.02)


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
def test_the_verdict_is_remembered_and_half_overrides_it(tmp_path, monkeypatch):
    first = Local(TINYBERT, "reranker", tmp_path, precision="auto").loaded
    assert first.precision == "bf16+fp32"
    assert first.passed_over[0].startswith("openvino bf16 on CPU moves scores by")
    assert sorted(file.parent.name for file in tmp_path.rglob("model.bin")) == ["bf16", "fp32"]
    monkeypatch.delattr(Probes, "examine")
    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "graph", lambda _: pytest.fail("it was built again"))
        assert Local(TINYBERT, "reranker", tmp_path, precision="auto").loaded == first
    assert Local(TINYBERT, "reranker", tmp_path, precision="half").loaded.precision == "bf16"


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
def test_a_classifier_in_bf16_stays_near_fp32(cache_dir):
    """`auto` would hide a wrong 16-bit graph, by falling back to fp32."""
    checkpoint = Checkpoint.open("toy")
    probes = Probes.compute(checkpoint, checkpoint.graph())
    local = Local("toy", "classifier", cache_dir, precision="half")
    got = np.concatenate(run_rows(local.run, probes.rows, local.loaded.buckets))
    assert local.loaded.precision == "bf16"
    assert np.median(np.abs(got - np.concatenate(probes.logits))) < 0.05


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
def test_minilm_keeps_the_speed_of_bf16(cache_dir):
    assert Local(MINILM, "reranker", cache_dir, precision="auto").loaded.precision == "bf16"


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
@pytest.mark.parametrize("model_type", ["bert", "deberta-v2", "modernbert"])
def test_every_16_bit_variant_of_every_backbone_stays_near_fp32(model_type, tmp_path, monkeypatch):
    source = checkpoints.write(tmp_path / "model", model_type)
    job = rerank(documents=[filler(n, n) for n in range(0, 120, 4)], raw_scores=True)
    expected = oracles.reference_logits(source, job)
    for variant in ("bf16", "mixed", "feed-forward"):
        monkeypatch.setattr(runtime, "_HALVES", {"BF16": (variant,)})
        [result] = Local(source, "reranker", tmp_path, precision="half").answer(job)
        assert np.abs(oracles.scores_by_index(result) - expected).mean() < np.std(expected) / 5


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
@pytest.mark.parametrize(("failures", "name"), [(1, "mixed"), (2, "feed-forward"), (3, "fp32")])
def test_each_step_down_keeps_more_in_fp32(failures, name, tmp_path, monkeypatch):
    strays = iter([*["moves scores by 0.021, past 0.02"] * failures, None])
    monkeypatch.setattr("models.probes._MOST_TOKENS", 100)
    monkeypatch.setattr(Probes, "examine", lambda *_: Verdict(stray=next(strays)))
    local = Local("toy", "classifier", tmp_path, precision="auto")
    assert local.loaded.precision == ("fp32" if name == "fp32" else "bf16")
    assert local.choice.record.build.name == f"openvino {name}"


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
def test_the_toy_strays_in_bf16_but_not_with_only_its_feed_forwards_in_it(cache_dir):
    local = Local("toy", "classifier", cache_dir, precision="auto")
    assert local.choice.record.build.name == "openvino feed-forward"
    heads = {"t": {"labels": ["billing", "login", "bug"], "multi_label": True, "cls_threshold": 0}}
    jobs = [classify(f"{filler(n % 9, n)} my invoice or password", heads) for n in range(30)]
    for job, result in zip(jobs, local.answer(*jobs), strict=True):
        oracles.assert_classified_alike(result, TOY_CLASSIFIER, job, 0.02)


@pytest.mark.parametrize(
    ("spread", "moved", "named"),
    [
        (6, lambda logit, chance: 0.3 * (logit < -9), "moves logits"),
        (6, lambda logit, chance: chance.gauss(0, 0.04) * (abs(logit) > 4), "moves logits"),
        (0.5, lambda logit, chance: chance.gauss(0, 0.01), "top answers"),
        (6, lambda logit, chance: chance.gauss(0, 0.01), None),
    ],
)
def test_the_check_rejects_errors_that_no_probe_score_shows(spread, moved, named):
    chance = random.Random(0)
    logits = [np.float32([chance.gauss(0, spread)]) for _ in range(300)]
    probes = Probes.of([Row(np.int32(n).tobytes(), (0,), 1) for n in range(300)], logits)

    def stream(batch):
        exact = [logits[np.frombuffer(row.tokens, np.int32)[0]][0] for [row] in batch.lanes]
        return np.float32([logit + moved(logit, chance) for logit in exact])

    verdict = probes.examine(stream, [Bucket(1, 64, 1)])
    assert verdict.error < 0.02
    assert named in verdict.stray if named else verdict.stray is None


def test_probes_are_in_the_languages_that_a_model_reads():
    assert languages_read(_encoder(Checkpoint.open(TINYBERT))) == []
    assert {"Arabic", "Chinese", "German"} <= set(languages_read(_encoder(Checkpoint.open(MMARCO))))


@pytest.mark.parametrize("unsure", [0, 0.1, 0.9])
def test_unsure_rows_get_the_fine_answer_and_a_fast_pass_that_does_not_pay_is_left_out(unsure):
    chance, ran = random.Random(0), {"fast": 0, "fine": 0}

    def build(name, error):
        def stream(batch):
            assert all(
                sum(row.length for row in lane) <= batch.bucket.length for lane in batch.lanes
            )
            logits = [row.second + error for lane in batch.lanes for row in lane]
            ran[name] += len(logits)
            return np.float32(logits)

        return stream

    buckets = [Bucket(length, 1, length) for length in (32, 128, 320, 512)]
    refining = Refining(build("fast", 0.125), build("fine", 0), buckets)
    for _ in range(100):
        wanted = [chance.randint(-2, 2) if chance.random() < unsure else 9 for _ in range(20)]
        rows = [Row(bytes(4 * chance.choice((5, 90, 512))), (0,), logit) for logit in wanted]
        got = refining(Batch(Bucket(512, 20, 512), [[row] for row in rows]))
        assert all(
            a == b or (b > SURE and a == b + 0.125) for a, b in zip(got, wanted, strict=True)
        )
    assert ran["fast"] < 200 if unsure > 0.5 else ran["fine"] <= 2500 * unsure


def test_a_batch_that_is_alone_runs_on_every_core_with_the_same_answer(cache_dir, monkeypatch):
    used, stream_of = [], runtime.compiling.stream_of

    def noting(compiled, longest):
        stream, streams = stream_of(compiled, longest), int(compiled.get_property("NUM_STREAMS"))
        return lambda batch: used.append(streams) or stream(batch)

    monkeypatch.setattr(runtime.compiling, "stream_of", noting)
    before = set(threading.enumerate())
    local = Local(TINYBERT, "reranker", cache_dir, streams=2, threads=2)
    local.answer(rerank())
    until(lambda: set(threading.enumerate()) <= before)
    shared, alone = (local.run(local.batches[0]._replace(alone=each)) for each in (False, True))
    assert used[-2:] == [2, 1]
    assert alone == pytest.approx(shared, abs=1e-4)


@pytest.mark.skipif(not machine.has_vnni(), reason="this CPU has no VNNI")
@pytest.mark.parametrize(("name", "precision"), [(MINILM, "int8+fp32"), (TINYBERT, "fp32")])
def test_without_16_bits_int8_serves_only_where_it_keeps_the_logits(
    name, precision, cache_dir, monkeypatch
):
    """On real text, TinyBERT's logits move by 0.44 in int8, while its scores hold."""
    monkeypatch.setattr(runtime, "_HALVES", {})
    local = Local(name, "reranker", cache_dir, precision="auto")
    assert local.loaded.precision == precision
    assert ("moves logits" in local.loaded.passed_over[-1]) == (precision == "fp32")
    job = rerank(documents=[ANSWER, *(filler(n, n) for n in range(1, 30))], raw_scores=True)
    [result] = local.answer(job)
    expected = oracles.reference_logits(name, job)
    assert oracles.scores_by_index(result) == pytest.approx(expected, abs=0.25)
