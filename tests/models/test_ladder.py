"""Going down the ladder, tuning, and the node's budget. `drills/test_mac.py` has the crashes."""

import platform
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("coremltools")

from bucketline.errors import ModelUnavailable
from config.names import DECIDE
from models.cache import files_in
from models.checkpoint import Checkpoint
from models.rows import Bucket
from models.runtimes import openvino, timing
from models.runtimes.base import Planned, Request
from models.runtimes.coreml import apple, published
from models.sources import TOY_CLASSIFIER
from tests.support import coreml_double, oracles
from tests.support.jobs import classify
from tests.support.oracles import Local
from tests.support.published import write_packages
from worker.node.budget import share

pytestmark = pytest.mark.xdist_group("ladder")
REFUSES = {"how": "refuses"}
NEURAL = ["ALL", "CPU_AND_NE"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    shapes = [(64, 4, 8), (128, 4, 8)]
    return write_packages(TOY_CLASSIFIER, tmp_path_factory.mktemp("published"), shapes)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def load(cache, monkeypatch):
    """A model on a Mac that has builds, but no verdicts yet."""
    for verdict in cache.rglob("verdict-*"):
        verdict.unlink()
    monkeypatch.setattr("models.runtimes.coreml.build._SHAPES", ((128, 1), (64, 1), (128, 2)))
    monkeypatch.setattr("models.probes._MOST_TOKENS", 1000)
    monkeypatch.setattr("models.runtimes.coreml.built.Built.discard", lambda _: None)

    def load(*failures, source="toy", runtime="auto", precision="auto", costs=None, **rest):
        with monkeypatch.context() as patched:
            coreml_double.install(patched.setattr, failures, costs or {"ALL": (2, 0)})
            local = Local(source, "classifier", cache, runtime, precision, max_tokens=128, **rest)
            local.first_devices = local.devices
            [result] = local.tuned().answer(classify())
        oracles.assert_classified_alike(result, TOY_CLASSIFIER, classify(), 0.02)
        return local

    return load


def test_it_serves_after_one_verdict_and_then_takes_the_fastest_sound_unit_for_each_bucket(load):
    costs = {
        "CPU_AND_GPU": (4e-3, 1e-8),
        "CPU_AND_NE": (1e-3, 3e-7),  # quicker only on the shortest lane
        "ALL": (1e-4, 0),
        "CPU_ONLY": (1e-2, 1e-6),
    }
    local = load({"how": "strays in fp16", "units": ["ALL"]}, costs=costs)
    assert local.first_devices == {"L128_B1": "CPU_AND_GPU", "L64_B1": None, "L128_B2": None}
    assert local.devices == {
        "L128_B1": "CPU_AND_GPU",
        "L64_B1": "CPU_AND_NE",
        "L128_B2": "CPU_AND_GPU",
    }
    [seconds] = local.loaded.functions[1].costs.values()
    assert seconds == pytest.approx(1e-3 + 3e-7 * 64**2)
    assert all(" on ALL " in line and " moves " in line for line in local.loaded.passed_over)


@pytest.mark.parametrize(
    ("failure", "serves", "named"),
    [
        (REFUSES | {"units": NEURAL}, "coreml fp16", "must be `nil`"),
        ({"how": "gives NaN", "units": ["CPU_AND_GPU"]}, "coreml fp16", "NaN"),
        ({"how": "strays in fp16"}, "coreml fp32", "moves scores"),
        (REFUSES, "openvino", "coreml fp32 on CPU_ONLY (L128_B1, L128_B2) does not load"),
    ],
)
def test_each_failure_moves_to_the_next_candidate(failure, serves, named, load):
    local = load(failure)
    assert local.choice.record.build.name.startswith(serves)
    assert not set(local.devices.values()) & set(failure.get("units", []))
    assert any(named in line for line in local.loaded.passed_over)


@pytest.mark.parametrize("function", ["L64_B1", "L128_B1"])
def test_a_bucket_that_fails_everywhere_is_dropped_if_another_takes_its_rows(function, load):
    local = load(REFUSES | {"functions": [function]})
    assert local.loaded.precision == "fp16"
    assert local.devices.keys() == {"L64_B1", "L128_B1", "L128_B2"} - {function}


def test_verdicts_outlast_a_new_host_name_but_not_a_new_macos(load, cache, monkeypatch):
    first = load(REFUSES | {"units": NEURAL})
    monkeypatch.setattr(platform, "node", lambda: "another-network.local")
    again = load()
    assert (again.first_devices, again.choice.record.has_judged) == (first.devices, False)
    assert again.loaded.passed_over == first.loaded.passed_over
    monkeypatch.setattr(platform, "release", lambda: "99.0.0")
    assert load().loaded.passed_over == []


def test_remembered_faults_are_judged_again_when_nothing_else_serves(load):
    with pytest.raises(ModelUnavailable):
        load(REFUSES, runtime="coreml")
    assert load(runtime="coreml").loaded.precision == "fp16"


@pytest.mark.parametrize(
    "setting",
    [
        {"compute_units": "CPU_AND_NE"},
        {"runtime": "coreml"},
        {"runtime": "coreml", "precision": "half"},
    ],
)
def test_an_explicit_setting_is_obeyed_or_fails_clearly(setting, load):
    with pytest.raises(
        ModelUnavailable, match=r"that the settings allow.* must be `nil`"
    ) as raised:
        load(REFUSES, **setting)
    assert ("fp32" in str(raised.value)) == ("precision" not in setting)
    assert ("CPU_ONLY" in str(raised.value)) == ("compute_units" not in setting)


def test_half_takes_a_unit_that_strays_only_if_all_do(load):
    costs = {"CPU_AND_GPU": (1e-3, 0), "CPU_ONLY": (0.5, 0)}
    strays = {"how": "strays in fp16", "units": ["CPU_AND_GPU"]}
    assert set(load(strays, precision="half", costs=costs).devices.values()) == {"CPU_ONLY"}


def test_decide_goes_from_the_published_packages_to_our_build_to_openvino(
    load, packages, cache, monkeypatch
):
    monkeypatch.setattr(published, "download", lambda _: packages)
    opened = []
    monkeypatch.setattr(
        Request,
        "checkpoint",
        lambda _: opened.append(1) or Checkpoint.open("toy", max_tokens=128),
    )
    assert load(source=DECIDE).choice.record.build.name == "coreml published"
    assert not opened  # its weights would be a second, large download
    for failure, name in ((REFUSES | {"functions": [None]}, "coreml fp16"), (REFUSES, "openvino")):
        for verdict in cache.rglob("verdict-*"):
            verdict.unlink()
        assert load(failure, source=DECIDE).choice.record.build.name.startswith(name)
    with pytest.raises(ModelUnavailable, match="coreml published on ALL"):
        load(REFUSES, source=DECIDE, coreml_packages="published")


@pytest.mark.parametrize(
    ("how", "named"), [("mixes up slots", "in another slot"), ("is unsure", "from the longest")]
)
def test_a_published_package_that_answers_obvious_questions_may_still_fail(
    how, named, load, packages
):
    local = load({"how": how, "lengths": [64]}, source=packages)
    assert list(local.devices) == ["L128_H4_K8"]
    assert named in local.loaded.passed_over[0]


def test_a_16_bit_compile_that_raises_leaves_fp32(tmp_path, monkeypatch):
    def compile_model(model, device, options):
        if options["INFERENCE_PRECISION_HINT"] != "f32":
            raise RuntimeError("Exception from src/inference/src/cpp/core.cpp:\nno such kernel")
        return real.compile_model(model, device, options)

    real = openvino.compiling.core()
    arm = SimpleNamespace(
        get_property=lambda *_: ["FP16"], read_model=real.read_model, compile_model=compile_model
    )
    monkeypatch.setattr(openvino.compiling, "core", lambda: arm)
    loaded = Local("toy", "classifier", tmp_path, precision="auto").loaded
    assert loaded.precision == "fp32"
    [line] = loaded.passed_over
    assert line.startswith("openvino fp16 on CPU does not load") and line.endswith("such kernel")
    with pytest.raises(ModelUnavailable, match="no such kernel"):
        Local("toy", "classifier", tmp_path, precision="half")


def test_a_mac_too_old_for_core_ml_says_so_and_serves(cache, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.7", (), ""))
    loaded = Local("toy", "classifier", cache, "auto").loaded
    assert loaded.runtime == "openvino"
    assert loaded.passed_over[0].endswith("but this is macOS 14.7")


@pytest.mark.skipif(coreml_double.ON_A_MAC, reason="Apple's compiler may rewrite the weights")
def test_equal_weights_are_stored_once_and_an_old_macos_leaves_no_copies(
    packages, tmp_path, monkeypatch
):
    coreml_double.install(monkeypatch.setattr)
    twins = shutil.copytree(packages, tmp_path / "twins", ignore=shutil.ignore_patterns("*L64*"))
    [package] = twins.glob("*.mlpackage")
    request = oracles.request_for(twins, "classifier", tmp_path / "cache")
    monkeypatch.setattr("models.cache._hold", lambda *_: None)  # as if the process had ended
    for name in "ab":
        apple.Compiled(package, apple.system_folder(request, name) / "c", request.cache_dir)
    first, second = (each for each in files_in(request.cache_dir) if each.name == apple.WEIGHTS)
    assert first.samefile(second)
    assert next(package.rglob(apple.WEIGHTS)).stat().st_nlink == 1  # a user's file is never linked
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.0", (), ""))
    apple.system_folder(request, "another model")
    assert not first.exists() and not second.exists()


def test_three_timings_give_the_cost_of_every_cpu_bucket(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    buckets, called = openvino.buckets_for(Checkpoint.open("toy"), is_fp32=True), set()

    def seconds(bucket):
        return 3e-4 + bucket.slots * (5e-6 + 8e-9 * bucket.length)

    def stream(batch):
        clock.now += seconds(batch.bucket) * (1 if batch.bucket in called else 9)
        called.add(batch.bucket)

    assert timing.measure(stream, buckets) == pytest.approx(list(map(seconds, buckets)))
    assert len(called) == 3


def functions(package_megabytes, count):
    size = package_megabytes * apple._LOADED_PER_STORED
    return [Planned(str(n), size, "ALL", {Bucket(8, 1, 1): 1}) for n in range(count)]


@pytest.mark.parametrize("decide", [functions(870, 3), functions(1016, 7)])
def test_half_of_16_gb_holds_decide_and_two_rerankers(decide):
    models = [decide, functions(226, 8), functions(44, 8)]  # mmarco and MiniLM
    assert [len(kept) >= 3 for kept in share(8192, models)] == [True] * 3


@given(
    st.lists(st.tuples(st.integers(1, 999), st.integers(1, 8)), max_size=5), st.integers(1, 9999)
)
def test_the_budget_holds_for_the_node_whatever_loads_first(sizes, megabytes):
    models = [functions(*each) for each in dict(sizes).items()]
    shares = share(megabytes, models)
    assert shares == share(megabytes, models[::-1])[::-1]
    assert all("0" in kept for kept in shares)
    used = sum(len(kept) * each[0].megabytes for kept, each in zip(shares, models, strict=True))
    assert used <= megabytes or all(len(kept) == 1 for kept in shares)
