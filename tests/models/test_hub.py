"""Downloads, against a Hub on loopback."""

import shutil
import time

import huggingface_hub
import pytest
from huggingface_hub import constants

from bucketline.errors import ModelUnavailable
from models.checkpoint import Checkpoint
from models.sources import TOY_CLASSIFIER, HubUnreachable
from models.stamps import stamp
from tests.support.hub import REPO, Hub

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.publish(TOY_CLASSIFIER)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        hub.naps = []
        monkeypatch.setattr(time, "sleep", hub.naps.append)
        hub.open = lambda source=REPO: Checkpoint.open(source, cache_dir=tmp_path / "cache")
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield hub


@pytest.mark.parametrize("where", ["/api/", WEIGHTS])
@pytest.mark.parametrize("status", [401, 403, 404, 408, 429, 500, 502, 503])
def test_a_refusal_is_told_from_passing_trouble_with_no_waiting(status, where, hub):
    hub.fault = lambda method, path: status if where in path else None
    with pytest.raises(ModelUnavailable if status <= 404 else HubUnreachable, match=str(status)):
        hub.open()
    assert not hub.naps
    hub.fault = lambda method, path: None
    assert hub.open().digest == Checkpoint.open("toy").digest


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("cut", HubUnreachable),
        ("garbled", HubUnreachable),
        (503, HubUnreachable),
        (403, ModelUnavailable),
    ],
)
def test_a_download_that_fails_midway_is_not_kept(fault, error, hub):
    hub.fault = lambda method, path: fault if method == "GET" and WEIGHTS in path else None
    with pytest.raises(error, match=WEIGHTS):
        hub.open()
    hub.fault = lambda method, path: None
    assert hub.open().digest == Checkpoint.open("toy").digest


@pytest.mark.parametrize(
    ("source", "cause"),
    [("owner/other", "HF_TOKEN"), (f"{REPO}@v9", "no such"), ("owner/a..b", "malformed")],
)
def test_what_the_hub_does_not_have_is_refused(source, cause, hub):
    with pytest.raises(ModelUnavailable, match=cause):
        hub.open(source)


def test_a_hub_that_is_down_is_unreachable_and_offline_mode_is_a_refusal(hub):
    hub.__exit__()
    with pytest.raises(HubUnreachable):
        hub.open()
    hub.go_offline()
    with pytest.raises(ModelUnavailable, match="HF_HUB_OFFLINE"):
        hub.open()


def test_half_of_another_tools_download_waits_for_the_hub(hub):
    huggingface_hub.hf_hub_download(REPO, "config.json")
    hub.fault = lambda method, path: 503
    with pytest.raises(HubUnreachable):
        hub.open()
    hub.fault = lambda method, path: None
    assert hub.open().digest == Checkpoint.open("toy").digest


def test_a_models_stamp_follows_its_pin(hub, tmp_path):
    cache = tmp_path / "cache"
    assert stamp(REPO, cache) == stamp(REPO, cache) != stamp(REPO, tmp_path / "another cache")
    first = hub.open().folder.name
    hub.publish(TOY_CLASSIFIER, {"tokenizer_config.json": b"{}"})
    huggingface_hub.snapshot_download(REPO)
    assert (stamp(REPO, cache), stamp(REPO, tmp_path / "another cache")) == (first, hub.main)


def test_a_model_stays_when_another_tool_updates_the_cache(hub):
    first = hub.open()
    newer = hub.publish(TOY_CLASSIFIER, {"tokenizer_config.json": b"{}"})
    huggingface_hub.snapshot_download(REPO)
    hub.requests.clear()
    assert (hub.open().folder, hub.open().digest) == (first.folder, first.digest)
    assert not hub.requests
    assert hub.open(f"{REPO}@{newer}").folder.name == newer


def test_an_earlier_download_is_adopted_and_not_updated(hub):
    folder = huggingface_hub.snapshot_download(REPO)
    hub.publish(TOY_CLASSIFIER, {"tokenizer_config.json": b"{}"})
    hub.requests.clear()
    assert str(hub.open().folder) == folder
    assert not hub.downloads()


SPOILERS = {
    "lost": lambda file: file.unlink(),
    "blob lost": lambda file: file.resolve().unlink(),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "zeroed": lambda file: file.write_bytes(file.read_bytes()[:-9] + bytes(9)),
}


@pytest.mark.parametrize("name", ["tokenizer_config.json", WEIGHTS])
@pytest.mark.parametrize("how", SPOILERS)
def test_a_damaged_file_alone_is_downloaded_again(how, name, hub):
    whole = hub.open()
    SPOILERS[how](whole.folder / name)
    hub.requests.clear()
    assert hub.open().digest == whole.digest
    assert set(hub.downloads()) <= {name}


@pytest.mark.parametrize("how", SPOILERS)
@pytest.mark.parametrize("downloader", ["this node", "another node", "another tool"])
def test_offline_a_whole_download_serves_and_a_damaged_one_is_refused(
    downloader, how, hub, tmp_path
):
    huggingface_hub.snapshot_download(REPO) if downloader == "another tool" else hub.open()
    if downloader == "another node":
        shutil.rmtree(tmp_path / "cache")
    hub.go_offline()
    whole = hub.open()
    assert whole.digest == Checkpoint.open("toy").digest
    SPOILERS[how](whole.folder / "tokenizer_config.json")
    with pytest.raises(ModelUnavailable, match=r"tokenizer_config\.json, which is missing or dam"):
        hub.open()


def test_a_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.publish(TOY_CLASSIFIER, {"encoder_config/config.json": b'{"model_type": "t5"}'})
    with pytest.raises(ModelUnavailable, match="model_type = 't5'"):
        hub.open()
    assert WEIGHTS not in hub.downloads()


def test_a_long_download_tells_how_far_it_is(hub, monkeypatch):
    steps = []
    monkeypatch.setattr("models.progress._listeners", [steps.append])
    monkeypatch.setattr("models.hub._FIRST_WORD_SECONDS", 1e-9)
    monkeypatch.setattr("models.hub._WORD_SECONDS", 0)
    hub.open()
    assert f"downloading {REPO}: {WEIGHTS}" in steps
    assert f"downloading {REPO}: 1 of 1 MB" in steps
