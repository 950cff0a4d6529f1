import pytest

from bucketline.address import Address
from bucketline.layout import Layout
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
        (None, {"result_url": "redis://other/1"}, "^BUCKETLINE_RESULT_URL: .*broker's server"),
        (None, {"transport_options": "sep=:"}, "^BUCKETLINE_TRANSPORT_OPTIONS: .*JSON"),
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
    assert (address.options["username"], address.options["password"]) == ("me", "p@ss")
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


def links(service, port=9100):
    """The variables that Kubernetes gives every pod for a Service, after BUCKETLINE_."""
    url, each = f"tcp://10.0.0.1:{port}", f"PORT_{port}_TCP"
    names = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": port, "SERVICE_PORT_HTTP_API": port}
    names |= {"PORT": url, each: url, f"{each}_PROTO": "tcp", f"{each}_PORT": port}
    names |= {f"{each}_ADDR": "10.0.0.1"}
    return {service + name: str(value) for name, value in names.items()}


@pytest.mark.parametrize("service", ["", "REDIS_", "METRICS_", "GATEWAY_V2_"])
def test_a_kubernetes_services_variables_are_ignored_and_typos_are_not(load, service):
    assert load("metrics_port = 9", **links(service)).metrics_port == 9
    with pytest.raises(SettingsError, match="did you mean BUCKETLINE_METRICS_PORT"):
        load(metric_port="9100")


@pytest.mark.parametrize(
    ("ours", "broker", "backend", "databases"),
    [
        ({}, "redis://a/1", "redis://a/2", (1, 2)),
        ({}, "redis://a/1", "", (1, 1)),
        ({"redis_url": "redis://a/3"}, "", "redis://a/2", (3, 2)),
        (
            {"redis_url": "redis://a/3", "result_url": "redis://a/4"},
            "redis://a",
            "redis://a",
            (3, 4),
        ),
        ({"redis_url": "redis://a/3"}, "redis://b/1", "redis://a/2", (3, 3)),
        ({}, "amqp://a", "django-db", (0, 0)),
    ],
)
def test_celerys_urls_serve_where_ours_are_unset(
    load, monkeypatch, ours, broker, backend, databases
):
    monkeypatch.setenv("CELERY_BROKER_URL", broker)
    monkeypatch.setenv("CELERY_RESULT_BACKEND", backend)
    layout = load(**ours).layout
    assert (layout.db, layout.result_db) == databases


def test_transport_options_are_a_table_or_json(load):
    table = '[transport_options]\nsep = ":"\nvisibility_timeout = 60'
    assert load(table).transport_options == {"sep": ":"}
    assert load(table, transport_options='{"priority_steps": [0]}').layout == Layout(steps=(0,))


def test_api_keys_are_never_shown(load):
    settings = load(api_keys="hunter2, hunter3")
    assert [key.get_secret_value() for key in settings.api_keys] == ["hunter2", "hunter3"]
    with pytest.raises(SettingsError, match=r"^BUCKETLINE_API_KEYS: ") as raised:
        load(api_keys="hunteré")
    assert "hunter" not in f"{settings!r} {settings.model_dump_json()} {raised.value}"
