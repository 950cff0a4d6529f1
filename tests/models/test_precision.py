import numpy as np
import pytest

from models.checkpoint import Checkpoint
from models.probes import Probes, reference_stream, run_rows
from models.rows import Bucket
from models.runtimes.openvino import OpenVinoRuntime, ladder
from models.runtimes.openvino.ops import openvino
from tests.support import checkpoints, oracles
from tests.support.jobs import ANSWER, MINILM, TINYBERT, filler, rerank
from tests.support.oracles import Local

HAS_BF16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def test_probes_are_unsure_and_notice_small_errors():
    checkpoint = Checkpoint.open(TINYBERT)
    graph = checkpoint.graph()
    probes, exact = Probes.compute(checkpoint, graph), reference_stream(graph, 512)
    assert sum(abs(logit) < 2 for [logit] in probes.logits) >= 10
    assert max(row.length for row in probes.rows) > 256
    buckets, few = ladder(checkpoint, "bf16"), probes.for_bucket(Bucket(512, 4, 512))
    assert few.fault(exact, buckets) is None
    assert "0.025" in few.fault(lambda batch: exact(batch) + 0.04, buckets)
    assert "NaN" in few.fault(lambda batch: exact(batch) * np.nan, buckets)
    off = probes.inspect(lambda batch: exact(batch) + 0.04, buckets[0], {})
    assert (off.error, off.fault) == (pytest.approx(0.01, abs=0.001), None)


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
    assert first.precision == "fp32"
    assert first.note.startswith("bf16 moves scores by")
    assert [file.parent.name for file in tmp_path.rglob("model.bin")] == ["fp32"]
    monkeypatch.delattr(Probes, "fault")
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
    for variant in ("bf16", "mixed"):
        monkeypatch.setattr(OpenVinoRuntime, "_choose_variant", lambda _, at=variant: (at, None))
        [result] = Local(source, "reranker", tmp_path).answer(job)
        assert np.abs(oracles.scores_by_index(result) - expected).mean() < np.std(expected) / 5


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
def test_a_model_that_just_fails_in_bf16_keeps_its_sums_in_fp32(tmp_path, monkeypatch):
    faults = iter(["moves scores by 0.021, past 0.02", None])
    monkeypatch.setattr(Probes, "fault", lambda *_: next(faults))
    local = Local("toy", "classifier", tmp_path, precision="auto")
    assert local.loaded.precision == "bf16"
    assert local.loaded.note.endswith("unless its sums and norms are fp32")
    assert not local.runtime.inspect(local.loaded.buckets[0]).fault
