import pytest

from bucketline.address import Address
from config.settings import Model, Settings, SettingsError, load_settings
from tests.conftest import ROOT
from tests.support.jobs import MMARCO


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(file=None, **variables):
        if file is not None:
            (tmp_path / "node.toml").write_bytes(file.encode())
            variables["config"] = str(tmp_path / "node.toml")
        for name, value in variables.items():
            monkeypatch.setenv(f"BUCKETLINE_{name.upper()}", value)
        return load_settings()

    return load


def test_the_environment_wins_over_the_file(load):
    settings = load("\ufeffseed = 3\r\n\r\nLEASE_SECONDS = 9\r\n", seed="4")
    assert (settings.seed, settings.lease_seconds) == (4, 9)


def test_paths_in_the_file_start_at_its_folder(load, tmp_path):
    (tmp_path / "mine").mkdir()
    settings = load('[classifiers]\na = "mine"\nb = "owner/name"\n[banks]\nc = "bank.json"')
    assert settings.classifiers == {"a": str(tmp_path / "mine"), "b": "owner/name"}
    assert settings.banks == {"c": str(tmp_path / "bank.json")}


def test_a_model_may_have_a_table(load, tmp_path):
    settings = load(
        '[classifier]\nsource = "./mine"\nword_splitter = "char"\n'
        '[rerankers.long]\nsource = "owner/name"\nmax_tokens = 2048',
        reranker='{"source": "owner/other", "precision": "fp32"}',
    )
    assert settings.models("classifier")["default"] == Model(
        source=str(tmp_path / "mine"), word_splitter="char"
    )
    assert settings.models("reranker") == {
        "default": Model(source="owner/other", precision="fp32"),
        "multilingual": Model(source=MMARCO),
        "long": Model(source="owner/name", max_tokens=2048),
    }


def test_multilingual_is_among_all_only_once_it_is_configured(load):
    assert ("reranker", "multilingual") not in load(preload="all").preloaded()
    settings = load('[rerankers]\nmultilingual = "owner/name"')
    assert ("reranker", "multilingual") in settings.preloaded()
    assert settings.sources("reranker")["multilingual"] == "owner/name"
    assert not settings.chose_reranker


def test_preload_takes_families_and_names(load):
    settings = load('[rerankers]\nbig = "owner/name"', preload="classify, big")
    assert settings.preloaded() == [("classifier", "default"), ("reranker", "big")]


@pytest.mark.parametrize(
    ("file", "variables", "message"),
    [
        (
            None,
            {"rerankr": "x"},
            "BUCKETLINE_RERANKR is not a setting; did you mean BUCKETLINE_RERANKER",
        ),
        (None, {"lease_seconds": "soon"}, "^BUCKETLINE_LEASE_SECONDS: "),
        (None, {"precision": "int8"}, "^BUCKETLINE_PRECISION: .*'half'"),
        (None, {"preload": "nothing"}, "^BUCKETLINE_PRELOAD: 'nothing'"),
        (None, {"banks": "a.json"}, "banks"),
        (None, {"config": "/no/such/file"}, "^BUCKETLINE_CONFIG: cannot read"),
        ("sead = 1", {}, "'sead' in .*node.toml is not a setting; did you mean seed"),
        ("seed = 'one'", {}, "^seed in .*node.toml: "),
        ("seed = ", {}, "line 1|end of document"),
        ("[banks]\ndefault = 'a'", {}, "'default' is taken"),
        ("[rerankers]\nbig = ''", {}, "'big' names no model"),
        ("[rerankers.big]\nmax_tokens = 99", {}, "node.toml: big.source: Field required"),
        ("[rerankers.big]\nsource = 'a/b'\nmax_token = 99", {}, "big.max_token: Extra"),
        ("[reranker]\nsource = 'a/b'\nmax_tokens = 9", {}, "^reranker in .*: max_tokens: "),
        ("[reranker]\nsource = 'a/b'\nword_splitter = 'char'", {}, "GLiNER2 classifiers only"),
        (None, {"reranker": "{oops"}, "^BUCKETLINE_RERANKER: "),
    ],
)
def test_a_mistake_is_named(load, file, variables, message):
    with pytest.raises(SettingsError, match=message):
        load(file, **variables)


@pytest.mark.parametrize(
    "url",
    [
        "amqp://:hunter2@host",
        "redis://:hunter2/x@host",
        "redis://:hunter2#@host",
        "redis://:hunter2@host?x=1",
        "hunter2",
        "redis://:1?hunter2@host",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(load, url):
    with pytest.raises(SettingsError, match=r"^BUCKETLINE_REDIS_URL: ") as raised:
        load(redis_url=url)
    assert "hunter2" not in str(raised.value)


def test_an_address_keeps_its_password_to_itself():
    address = Address.parse(
        "sentinel://me:p%40ss@a;sentinel://[::1]:5/2?master_name=m&sentinel_password=p2ss"
    )
    assert (address.username, address.password) == ("me", "p@ss")
    assert str(address) == "sentinel://a:26379/2;sentinel://[::1]:5/2"
    assert "p@ss" not in repr(address)
    assert "p2ss" not in repr(address)


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [
        name
        for name in Settings.model_fields
        if f"`{name.upper()}`" not in manual and f"[{name}]" not in manual
    ] == []
