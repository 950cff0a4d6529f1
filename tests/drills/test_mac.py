"""A real worker on a Mac whose Core ML refuses, crashes or hangs."""

import json

import pytest

pytest.importorskip("coremltools")

from benchmarks.rig import until
from models.checkpoint import Checkpoint
from models.runtimes.coreml import build
from models.sources import TOY_CLASSIFIER
from tests.conftest import bucketline, hooked, nodes
from tests.support import coreml_double, oracles
from tests.support.jobs import classify, filler
from worker.cli.private import free_port

pytestmark = pytest.mark.xdist_group("mac")
JOBS = [classify(), classify(filler(20) + " where is my parcel")]
GPU = {"units": ["CPU_AND_GPU"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mac") / "build"
    with pytest.MonkeyPatch.context() as patch:
        coreml_double.spare(patch.setattr, ((128, 1), (64, 1)))
        build.write_build(Checkpoint.open(str(TOY_CLASSIFIER), max_tokens=128), "fp16", folder)
    return folder


@pytest.fixture
def mac(start, folder, tmp_path):
    def mac(*failures, costs=None, **given):
        env = hooked(mac={"failures": failures, "costs": costs or {"ALL": (2, 0)}})
        usual = {"runtime": "auto", "precision": "auto", "classifier": folder}
        return start(env=env, cache_dir=tmp_path / "cache", **usual | given)

    return mac


def assert_answers(redis, node):
    states = redis.run(JOBS)
    for job, state in zip(JOBS, states, strict=True):
        assert state["status"] == "SUCCESS", (state, node.log.read_text())
        oracles.assert_classified_alike(state["result"], TOY_CLASSIFIER, job, 0.02)
    return states[0]["result"]["meta"]


def model(redis):
    return nodes(redis.url)[0]["models"][0]


def test_crashes_and_hangs_pass_a_unit_over_for_good_and_cost_no_job(mac, redis):
    failures = [
        {"how": "crashes running"} | GPU,
        {"how": "hangs running", "units": ["CPU_AND_NE"], "functions": ["L128_B1"]},
        {"how": "refuses", "units": ["CPU_AND_NE"], "functions": ["L64_B1"]},
        {"how": "crashes loading", "units": ["CPU_ONLY"]},
    ]
    node = mac(*failures, batch_timeout_seconds=3)
    assert assert_answers(redis, node)["precision"] == "fp16"
    until(lambda: "L64_B1) crashed while loading" in str(model(redis).get("passed_over")))
    assert_answers(redis, node)
    found = model(redis)
    assert set(found["devices"].values()) == {"ALL"}
    assert "CPU_AND_GPU (L128_B1, L64_B1) crashed while running (Abort" in found["passed_over"][0]
    assert "hung while running" in bucketline("status", url=redis.url).stdout
    assert "crashed while running" in node.events("model.passed_over")[0]["reason"]
    assert not node.events("model.fault")
    node.__exit__(None, None, None)
    later = mac(*failures, batch_timeout_seconds=3)
    assert_answers(redis, later)
    until(lambda: len(model(redis).get("passed_over", ())) == len(found["passed_over"]))
    assert not later.events("model.progress")


def test_the_first_answer_waits_for_no_tuning(mac, redis):
    node = mac({"how": "hangs loading", "functions": ["L64_B1"]})
    assert assert_answers(redis, node)["bucket"] == 128
    assert model(redis)["devices"] == {"L128_B1": "CPU_AND_GPU"}


def test_the_tuner_moves_a_bucket_to_the_unit_that_costs_favour(mac, redis):
    costs = {"CPU_AND_GPU": (4e-3, 1e-8), "CPU_AND_NE": (1e-3, 3e-7)}
    node = mac({"how": "refuses", "units": ["ALL"]}, costs=costs, preload="classifier")
    wanted = {"L128_B1": "CPU_AND_GPU", "L64_B1": "CPU_AND_NE"}
    until(lambda: nodes(redis.url) and model(redis).get("devices") == wanted)
    assert assert_answers(redis, node)["bucket"] == 64


def test_a_unit_that_fails_only_while_serving_is_given_up(mac, redis):
    node = mac({"how": "crashes running", "serving": True} | GPU, coreml_memory_mb=1)
    assert_answers(redis, node)
    found = model(redis)
    assert "passes alone, but not while serving" in found["passed_over"][0]
    assert list(found["devices"]) == ["L128_B1"]  # all that the budget allows


def test_a_mac_that_refuses_everything_answers_through_openvino(mac, redis):
    node = mac(
        {"how": "refuses"},
        precision="fp32",
        classifier=json.dumps({"source": "toy", "max_tokens": 128}),
    )
    assert assert_answers(redis, node)["runtime"] == "openvino"


def test_check_reports_every_candidate_and_only_the_placement_it_knows(folder, redis, tmp_path):
    def check(*flags, units="auto", **trouble):
        env = hooked(mac=trouble) | {
            "BUCKETLINE_CLASSIFIER": str(folder),
            "BUCKETLINE_CACHE_DIR": str(tmp_path),
            "BUCKETLINE_COMPUTE_UNITS": units,
            "BUCKETLINE_PRECISION": "half",
        }
        return bucketline("check", "classifier", *flags, url=redis.url, env=env)

    ended = check("--json", failures=[{"how": "refuses", "units": ["ALL", "CPU_AND_NE"]}])
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["sound"]) == (0, True), ended.stderr
    assert report["machine"]["os"].startswith("macOS") and redis.url not in ended.stdout
    [found] = report["models"]
    assert len(found["candidates"]) == 8
    for each in found["candidates"]:
        if each["device"] in ("ALL", "CPU_AND_NE"):
            assert "must be `nil`" in each["verdict"]
        else:
            assert each["verdict"] == "ok" and each["error"] < 0.02 < each["tokens_per_second"]
    assert [bool(each["operations"]) for each in found["plan"]] == [True, False]
    ended = check(units="CPU_ONLY", plan_fails=True)
    assert ended.returncode == 0 and "MB, no plan: AttributeError" in ended.stdout
    ended = check(units="ALL", failures=[{"how": "gives NaN"}])
    assert ended.returncode == 1 and "FAULT" in ended.stdout


def test_a_node_neither_forks_nor_looks_up_its_own_address(start, redis):
    node = start(env=hooked(audit=True), metrics_port=free_port())
    assert_answers(redis, node)
    assert [
        event
        for event in ("fork", "Popen", "gethostbyaddr")
        if f"audit: {event}" in node.log.read_text()
    ] == []
    assert "audit: posix_spawn" in node.log.read_text()
