"""The Core ML runtime on real packages: through Core ML on a Mac, through the double elsewhere."""

import hashlib
import json
import platform
import shutil
import sys

import numpy as np
import pytest

pytest.importorskip("coremltools")

from bucketline.errors import ModelUnavailable
from config.names import DECIDE, MMARCO
from models.cache import files_in
from models.checkpoint import Checkpoint
from models.graphs.inputs import Layout
from models.probes import Probes
from models.rows import Batch, Bucket, Row
from models.runtimes import first_runtime
from models.runtimes.coreml import apple, published
from models.runtimes.coreml.build import buckets_for, write_build
from models.runtimes.coreml.manifest import PACKAGE
from models.runtimes.coreml.mil_ops import save_package
from models.sources import TOY_CLASSIFIER
from tests.conftest import bucketline, hooked
from tests.support import checkpoints, coreml_double, oracles
from tests.support.jobs import (
    ANSWER,
    MXBAI,
    TINYBERT,
    classify,
    draw,
    expected_draw,
    filler,
    rerank,
)
from tests.support.oracles import Local
from tests.support.published import write_packages

pytestmark = pytest.mark.xdist_group("coreml")
SHAPES = [(128, 4, 8), (128, 4, 32), (512, 4, 32)]
GPU = {"compute_units": "CPU_AND_GPU"}
STRAYS = {"how": "strays in fp16"}
ALL_SCORES = {"multi_label": True, "cls_threshold": 0.0}
CLASSIFY_JOBS = [
    classify(),
    classify(
        filler(60) + " where is my parcel", {"t": {"labels": ["bug", "shipping"], **ALL_SCORES}}
    ),
    classify(tasks={name: {"labels": ["login", "bug"], **ALL_SCORES} for name in "abcdef"}),
    classify(tasks={"t": {"labels": list(map(str, range(77))), **ALL_SCORES}}),
]
RERANK_JOB = rerank(documents=[ANSWER, "five days", "", filler(300) + ANSWER, "a refund"])


@pytest.fixture
def mac(monkeypatch):
    coreml_double.install(monkeypatch.setattr)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    return write_packages(TOY_CLASSIFIER, tmp_path_factory.mktemp("published"), SHAPES)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "reranker"
    ended = bucketline("build", TINYBERT, "--runtime", "coreml", "--out", folder, env=hooked())
    assert ended.returncode == 0, ended.stderr
    return folder


def assert_reranked_alike(result):
    expected = 1 / (1 + np.exp(-oracles.reference_logits(TINYBERT, RERANK_JOB)))
    assert oracles.scores_by_index(result) == pytest.approx(expected, abs=0.02)


def test_a_build_has_static_functions_that_share_fp16_weights(built):
    spec, program = coreml_double.load_package(str(built / PACKAGE))
    shapes = {
        f.name: {i.name: tuple(i.type.multiArrayType.shape) for i in f.input}
        for f in spec.description.functions
    }
    assert shapes["L128_B8"]["input_ids"] == (8, 128)
    assert len(shapes) == len(program.functions) == 8
    assert shapes["L256_B16"]["input_ids"] == (16, 256)
    weights = (Checkpoint.open(TINYBERT).folder / "model.safetensors").stat().st_size / 2
    assert sum(path.stat().st_size for path in files_in(built / PACKAGE)) < 1.05 * weights
    operations = program.functions["L128_B8"].operations
    assert "scaled_dot_product_attention" not in {op.op_type for op in operations}
    assert min(op.epsilon.val for op in operations if op.op_type == "layer_norm") >= 1e-7


@pytest.mark.parametrize("model_type", ["bert", "deberta-v2", "modernbert"])
def test_every_axis_of_every_function_is_within_the_neural_engines_limits(model_type, tmp_path):
    """But for the table of words, which is a constant that the CPU gathers from."""
    source = checkpoints.write(tmp_path / "model", model_type)
    checkpoint = Checkpoint.open(str(source))
    save_package(checkpoint.graph(), buckets_for(checkpoint), "fp16", tmp_path / PACKAGE)
    _, program = coreml_double.load_package(str(tmp_path / PACKAGE))
    assert {"L512_B2", "L256_B16"} <= program.functions.keys()
    for function in program.functions.values():
        shapes = [op.outputs[0].shape for op in function.operations if op.op_type != "const"]
        assert max(map(max, shapes)) <= 16_384 and max(map(len, shapes)) <= 5


@pytest.mark.parametrize("name", [MXBAI, MMARCO])
def test_real_weights_keep_their_scores_in_a_saved_fp16_package(name, mac, tmp_path):
    checkpoint, bucket = Checkpoint.open(name), Bucket(128, 2, 8)
    graph = checkpoint.graph()
    save_package(graph, [bucket], "fp16", tmp_path / PACKAGE)
    predict = apple.Compiled(tmp_path / PACKAGE, tmp_path / "compiled", tmp_path).load(
        "CPU_ONLY", bucket.name
    )

    def stream(batch):
        layout = Layout(batch, checkpoint.length, all_markers=True)
        return layout.read(*predict([{key: layout.inputs[key] for key in graph.backbone.inputs}]))

    probes = Probes.compute(checkpoint, graph, 14).for_bucket(bucket)
    verdict = probes.examine(stream, [bucket])
    assert (verdict.fault, verdict.stray) == (None, None)
    assert 0 < verdict.error < 0.01


@pytest.mark.parametrize("classifier", ["our build", "published"])
def test_a_worker_answers_every_kind_of_job(classifier, built, packages, redis, start, tmp_path):
    source = packages if classifier == "published" else "toy"
    models = {"classifier": source, "reranker": built, "coreml_memory_mb": 1}  # no tuning
    env = hooked(mac={}, shapes=[[512, 1]])
    node = start(env=env, runtime="auto", precision="auto", cache_dir=tmp_path, **models, **GPU)
    *classified, reranked, drawn = redis.run([*CLASSIFY_JOBS, RERANK_JOB, draw()])
    for job, state in zip(CLASSIFY_JOBS, classified, strict=True):
        assert state["status"] == "SUCCESS", (state, node.log.read_text())
        oracles.assert_classified_alike(state["result"], TOY_CLASSIFIER, job, 0.02)
    assert_reranked_alike(reranked["result"])
    assert drawn["result"] == expected_draw(draw()["kwargs"])
    assert {state["result"]["meta"]["runtime"] for state in (*classified, reranked)} == {"coreml"}


def test_short_and_long_rows_share_one_fp16_batch(built, mac, cache_dir):
    local = Local(built, "reranker", cache_dir, "coreml", "half", **GPU).tuned("L512_B2")
    [result] = local.answer(RERANK_JOB, buckets=[max(local.loaded.buckets)])
    assert len(local.batches) == 1
    assert_reranked_alike(result)


def test_a_batch_is_one_call_on_permanent_buffers(packages, mac, cache_dir, monkeypatch):
    local, calls = Local(packages, "classifier", cache_dir, "coreml", "auto", **GPU).tuned(), []
    local.answer(classify())
    predict = apple.ct.models.CompiledMLModel.predict
    monkeypatch.setattr(
        apple.ct.models.CompiledMLModel,
        "predict",
        lambda model, data: calls.append(data) or predict(model, data),
    )
    for text in ("my parcel", "my invoice"):
        local.answer(*[classify(text)] * 3)
    first, second = calls
    assert len(first) == 3
    assert all(a[name] is b[name] for a, b in zip(first, second, strict=True) for name in a)
    assert {name: (value.dtype.name, value.shape) for name, value in first[0].items()} == {
        "input_ids": ("int32", (1, 128)),
        "attention_mask": ("int32", (1, 128)),
        "marker_indices": ("int32", (1, 4, 8)),
        "marker_mask": ("float32", (1, 4, 8)),
    }


def test_packages_are_chosen_by_length_and_labels(packages, mac, cache_dir):
    local = Local(packages, "classifier", cache_dir, "coreml", "auto", **GPU).tuned()
    many = classify("", {"t": list("abcdefghijklmnopqrstuvwxyz0123456")})
    for job in (classify(), many, classify(filler(60))):
        local.answer(job)
    assert [(batch.bucket.length, batch.bucket.markers) for batch in local.batches] == [
        (128, 32),
        (128, 128),
        (512, 512),
    ]


def test_more_labels_than_slots_take_several_calls(mac, cache_dir, tmp_path):
    local = Local(
        write_packages(TOY_CLASSIFIER, tmp_path, [(512, 4, 8)]),
        "classifier",
        cache_dir,
        "coreml",
        "auto",
    )
    oracles.assert_classified_alike(
        local.answer(CLASSIFY_JOBS[-1])[0], TOY_CLASSIFIER, CLASSIFY_JOBS[-1], 0.02
    )


@pytest.mark.parametrize(("scale", "fault"), [(-1, "obvious questions wrong"), (np.nan, "NaN")])
def test_a_package_with_senseless_answers_does_not_serve(scale, fault, mac, cache_dir, tmp_path):
    folder = write_packages(TOY_CLASSIFIER, tmp_path, SHAPES[:1], scale)
    with pytest.raises(ModelUnavailable, match=fault):
        Local(folder, "classifier", cache_dir, "coreml", "auto").answer(classify())


def test_a_build_that_strays_in_fp16_moves_to_fp32(monkeypatch, tmp_path):
    coreml_double.install(monkeypatch.setattr, [STRAYS])
    coreml_double.spare(monkeypatch.setattr)
    source = shutil.copytree(Checkpoint.open(TINYBERT).folder, tmp_path / "checkpoint")
    write_build(Checkpoint.open(str(source)), "fp16", tmp_path / "copied")
    local = Local(tmp_path / "copied", "reranker", tmp_path, "coreml", "auto")
    assert local.loaded.precision == "fp32"
    assert "fp16 on CPU_AND_GPU (L512_B1" in local.loaded.passed_over[0]
    assert "moves scores by" in local.loaded.passed_over[0]
    assert_reranked_alike(local.answer(RERANK_JOB)[0])
    shutil.rmtree(source)
    with pytest.raises(
        ModelUnavailable, match=r"`--precision fp32` .* passed over: .* moves scores by"
    ):
        Local(tmp_path / "copied", "reranker", tmp_path, "coreml", "auto")


def test_a_damaged_build_is_made_again_or_refused(mac, tmp_path, monkeypatch):
    coreml_double.spare(monkeypatch.setattr)
    source, copied = checkpoints.copy(TINYBERT, tmp_path / "checkpoint"), tmp_path / "copied"
    checkpoints.edit(source / "tokenizer_config.json", do_lower_case=False)
    write_build(Checkpoint.open(str(source), max_tokens=64), "fp16", copied)

    def answer():
        return Local(copied, "reranker", tmp_path, "coreml", "half").answer(rerank(raw_scores=True))

    [expected] = answer()
    reference = oracles.reference_logits(source, rerank())
    assert oracles.scores_by_index(expected) == pytest.approx(reference, abs=0.1)
    for weights in tmp_path.rglob("weight.bin"):  # the build's, and its compiled copy's
        weights.write_bytes(weights.read_bytes()[: -(2**20)] + bytes(2**20))
    assert answer() == [expected]
    shutil.rmtree(source)
    with pytest.raises(ModelUnavailable, match=r"a sound folder .*weight\.bin is damaged"):
        answer()


def test_a_build_of_format_1_still_opens(monkeypatch, tmp_path):
    """That format had no checksums and no settings files, and a digest of three files."""
    coreml_double.spare(monkeypatch.setattr)
    source, old = checkpoints.copy(TINYBERT, tmp_path / "checkpoint"), tmp_path / "old"
    write_build(Checkpoint.open(str(source)), "fp16", old)
    manifest = json.loads((old / "bucketline.json").read_text())
    assert manifest["inputs"] == ["input_ids", "segment_ids", "position_ids", "markers"]
    files = ("config.json", "model.safetensors", "tokenizer.json")
    hashes = tuple(hashlib.sha256((source / name).read_bytes()).hexdigest() for name in files)
    manifest |= {"format": 1, "digest": hashlib.sha256(repr(hashes).encode()).hexdigest()[:24]}
    del manifest["outputs"]
    (old / "bucketline.json").write_text(json.dumps(manifest))
    for name in ("checksums.json", "config.json", "tokenizer_config.json"):
        (old / name).unlink()
    # Its packages take the position ids of a row's second text from 512.
    row = Row(bytes(3 * 4), (0,), 2)
    layout = Layout(Batch(Bucket(3, 1, 1), [[row]]), 512, all_markers=True)
    assert layout.inputs["position_ids"].tolist() == [[0, 1, 514]]
    for precision, failures in (("fp16", []), ("fp32", [STRAYS])):
        coreml_double.install(monkeypatch.setattr, failures)
        local = Local(old, "reranker", tmp_path / precision, "coreml", "auto")
        assert local.loaded.precision == precision
        assert_reranked_alike(local.answer(RERANK_JOB)[0])


def test_a_build_serves_shorter_rows_but_not_longer_ones(built, mac, cache_dir):
    assert Local(built, "reranker", cache_dir, "coreml", "half", max_tokens=99).encoder.length == 99
    with pytest.raises(ModelUnavailable, match="max_tokens is 600, but it was built for 512"):
        Local(built, "reranker", cache_dir, "coreml", "half", max_tokens=600)


def test_the_default_classifier_downloads_only_the_packages_it_needs(
    packages, mac, tmp_path, monkeypatch
):
    from huggingface_hub.utils import filter_repo_objects

    files = [str(path.relative_to(packages)) for path in files_in(packages)]
    listed = [*files, *(name.replace("fp16", "w8") for name in files), "README.md"]

    def snapshot(repo, revision, allow_patterns, local_dir, tqdm_class):
        assert (repo, revision) == (published.REPO, published.REVISION)
        for name in filter_repo_objects(listed, allow_patterns=allow_patterns):
            (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(packages / name, local_dir / name)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo, revision: listed)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    local = Local(DECIDE, "classifier", tmp_path, "coreml", "auto")
    assert sorted(
        path.stem[-11:] for path in local.loaded.tokenizer_folder.glob("*.mlpackage")
    ) == ["L128_H4_K32", "L512_H4_K32"]
    assert local.answer(classify())[0]["results"]["topic"]["label"] == "login"
    cut = next(local.loaded.tokenizer_folder.rglob("weight.bin"))
    whole = cut.read_bytes()
    cut.write_bytes(whole[:99])
    assert published.download(tmp_path) and cut.read_bytes() == whole
    monkeypatch.setattr("huggingface_hub.list_repo_files", None)  # a second start asks nothing
    assert Local(DECIDE, "classifier", tmp_path, "coreml", "auto").loaded == local.loaded


@pytest.mark.skipif(coreml_double.ON_A_MAC, reason="there is no double on a Mac")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda inputs: inputs.update(ids=inputs.pop("input_ids")),
        lambda inputs: inputs.update(input_ids=inputs["input_ids"].astype(np.int64)),
        lambda inputs: inputs.update(input_ids=inputs["input_ids"][:, 1:]),
        lambda inputs: inputs["input_ids"].setflags(write=False),
    ],
)
def test_the_double_refuses_what_core_ml_refuses(spoil, built, tmp_path):
    coreml_double.compile_model(str(built / PACKAGE), str(tmp_path / "m.mlmodelc"))
    model = coreml_double.CompiledModel(
        str(tmp_path / "m.mlmodelc"), apple.ct.ComputeUnit.ALL, "L64_B1"
    )
    names = json.loads((built / "bucketline.json").read_text())["inputs"]
    inputs = {name: np.zeros((1, 4 if name == "markers" else 64), np.int32) for name in names}
    assert model.predict(inputs)["logits"].shape == (1, 4)
    spoil(inputs)
    with pytest.raises(RuntimeError):
        model.predict([inputs])


@pytest.mark.parametrize(
    ("macos", "python", "named"),
    [
        ("", (3, 14), platform.system()),
        ("14.7", (3, 14), "macOS 14.7"),
        ("15.0", (3, 15), "Python"),
    ],
)
def test_a_machine_that_cannot_run_core_ml_is_told_why(macos, python, named, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(platform, "mac_ver", lambda: (macos, (), ""))
        patched.setattr(sys, "version_info", python)
        with pytest.raises(ModelUnavailable, match=f"needs macOS 15 .* but this is {named}"):
            first_runtime("coreml")
