"""A node's settings, from the environment and an optional TOML file."""

import json
import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_cache_path
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    SecretStr,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict
from pydantic_settings.exceptions import SettingsError as UnreadableVariable

from bucketline.address import DEFAULT_URL, Address
from bucketline.errors import BucketlineError, quoted
from bucketline.jobs import Limits
from bucketline.layout import Layout, database_on, read_options
from config.environment import celery_urls, is_service_link
from config.names import (
    DECIDE,
    DEFAULT,
    MMARCO,
    MOST_TOKENS,
    MULTILINGUAL,
    TOY,
    Family,
    WordSplitter,
)

PREFIX = "BUCKETLINE_"
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Precision = Literal["auto", "half", "fp32"]
_PRELOAD_WORDS: dict[Family, tuple[str, ...]] = {
    "classifier": ("classifier", "classify"),
    "reranker": ("reranker", "rerank"),
    "bank": ("bank", "prompt_bank", "sample", "sample_prompt"),
}
_BUILT_IN: dict[Family, dict[str, Any]] = {
    "classifier": {TOY: TOY},
    "reranker": {MULTILINGUAL: MMARCO},
    "bank": {TOY: TOY},
}


class SettingsError(BucketlineError):
    """A setting is unknown or has a value that cannot be used."""


class Model(BaseModel):
    """A model's table. What it leaves out comes from the checkpoint or the node's settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: Annotated[str, Field(pattern=r"\S")]
    max_tokens: Annotated[int, Field(ge=32, le=MOST_TOKENS)] | None = None
    precision: Precision | None = None
    word_splitter: WordSplitter | None = None


def _table_from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) and value.startswith("{") else value


SourceOrTable = Annotated[
    Annotated[str, Tag("<source>")] | Annotated[Model, Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, dict | Model) else "<source>"),
    BeforeValidator(_table_from_json),
]


TransportOptions = Annotated[dict[str, Any], NoDecode, BeforeValidator(read_options)]


class _Variables(EnvSettingsSource):
    def __init__(self, settings: type[BaseSettings]) -> None:
        super().__init__(settings)
        self.env_vars = {
            name: value for name, value in self.env_vars.items() if not is_service_link(name, value)
        }


class Settings(Limits, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, extra="forbid", frozen=True
    )

    redis_url: SecretStr = SecretStr(DEFAULT_URL)
    result_url: SecretStr | None = None
    transport_options: TransportOptions = Field(default_factory=dict)
    result_transport_options: TransportOptions = Field(default_factory=dict)
    track_started: bool = False
    result_extended: bool = False

    classifier: Annotated[SourceOrTable, NoDecode] = DECIDE
    reranker: Annotated[SourceOrTable, NoDecode] = "cross-encoder/ms-marco-TinyBERT-L2-v2"
    prompt_bank: str | None = None
    classifiers: dict[str, SourceOrTable] = Field(default_factory=dict)
    rerankers: dict[str, SourceOrTable] = Field(default_factory=dict)
    banks: dict[str, str] = Field(default_factory=dict)
    seed: int = 0
    preload: Annotated[list[str], NoDecode] = Field(default_factory=list)

    runtime: Literal["auto", "coreml", "openvino"] = "auto"
    precision: Precision = "auto"
    threads: PositiveInt | None = None
    compute_units: Literal["auto", "ALL", "CPU_AND_GPU", "CPU_AND_NE", "CPU_ONLY"] = "auto"
    coreml_packages: Literal["auto", "published", "build"] = "auto"
    coreml_memory_mb: PositiveInt | None = None
    cache_dir: Path = user_cache_path("bucketline")

    lease_seconds: Annotated[Seconds, Field(ge=1)] = 30
    batch_timeout_seconds: Seconds = 60
    load_timeout_seconds: Seconds = 3600
    model_wait_seconds: Annotated[float, Field(ge=0, le=86_400)] = 600
    drain_seconds: Seconds = 10
    result_ttl_seconds: PositiveInt = 86_400

    metrics_port: Annotated[int, Field(ge=0, le=65535)] = 0  # 0 is off
    metrics_host: str = "127.0.0.1"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: Any, *_: Any, **__: Any
    ) -> tuple[Any, ...]:
        return init_settings, _Variables(settings_cls)

    @field_validator("redis_url")
    @classmethod
    def _is_a_url(cls, url: SecretStr) -> SecretStr:
        Address.parse(url.get_secret_value())
        return url

    @field_validator("result_url")
    @classmethod
    def _is_on_the_broker(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if url and (broker := info.data.get("redis_url")):
            database_on(Address.parse(broker.get_secret_value()), url.get_secret_value())
        return url

    @field_validator("api_keys")
    @classmethod
    def _keys_fit_a_header(cls, keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if not all(re.fullmatch("[!-~]+", key.get_secret_value()) for key in keys):
            raise ValueError("a key must be printable ASCII with no spaces, and not empty")
        return keys

    @field_validator("preload", "api_keys", mode="before")
    @classmethod
    def _split_on_commas(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("classifiers", "rerankers", "banks")
    @classmethod
    def _names_are_usable(cls, named: dict[str, Any]) -> dict[str, Any]:
        if DEFAULT in named:
            raise ValueError(f"the name {DEFAULT!r} is taken by the default one")
        if empty := [name for name, source in named.items() if not str(source).strip()]:
            raise ValueError(f"{quoted(empty[0])} names no model or file")
        return named

    @field_validator("reranker", "rerankers")
    @classmethod
    def _splits_no_words(cls, value: Any) -> Any:
        tables = value.values() if isinstance(value, dict) else [value]
        if any(isinstance(table, Model) and table.word_splitter for table in tables):
            raise ValueError("word_splitter is for GLiNER2 classifiers only")
        return value

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    @property
    def address(self) -> Address:
        return Address.parse(self.redis_url.get_secret_value())

    @property
    def layout(self) -> Layout:
        url = self.result_url.get_secret_value() if self.result_url else None
        return Layout.of(self.address, url, self.transport_options, self.result_transport_options)

    def client_arguments(self) -> dict[str, Any]:
        """For a `Client` or `AsyncClient` that reaches nodes with these settings."""
        return {
            "url": self.redis_url.get_secret_value(),
            "result_url": (self.result_url or self.redis_url).get_secret_value(),
            "transport_options": self.transport_options,
            "result_transport_options": self.result_transport_options,
        }

    @property
    def chose_reranker(self) -> bool:
        return "reranker" in self.model_fields_set

    def models(self, family: Family) -> dict[str, Model]:
        """The names a job may pick from, each with its table."""
        entries = _BUILT_IN[family] | self._configured(family)
        if DEFAULT in entries:
            entries = {DEFAULT: entries[DEFAULT]} | entries
        return {
            name: entry if isinstance(entry, Model) else Model.model_construct(source=entry)
            for name, entry in entries.items()
        }

    def sources(self, family: Family) -> dict[str, str]:
        """The names a job may pick from, each with its Hub id or path."""
        return {name: model.source for name, model in self.models(family).items()}

    def _configured(self, family: Family) -> dict[str, str | Model]:
        default = self.prompt_bank if family == "bank" else getattr(self, family)
        return {**({DEFAULT: default} if default else {}), **getattr(self, f"{family}s")}

    def preloaded(self) -> list[tuple[Family, str]]:
        """The family and name of everything that `preload` asks for."""
        return self.named(self.preload, PREFIX + "PRELOAD")

    def named(self, words: list[str], where: str) -> list[tuple[Family, str]]:
        chosen = []
        for word in words:
            found = [
                (family, name)
                for family, words in _PRELOAD_WORDS.items()
                for name, source in self.sources(family).items()
                if word in (name, source)
                or (word in words and name == DEFAULT)
                or (word == "all" and name in self._configured(family))
            ]
            if not found:
                raise SettingsError(
                    f"{where}: {quoted(word)} is not classifier, reranker, all, "
                    "or the name of a configured model or bank"
                )
            chosen += found
        return list(dict.fromkeys(chosen))


def load_settings() -> Settings:
    """Read the settings, or raise `SettingsError` naming the one at fault."""
    file = os.environ.get(PREFIX + "CONFIG")
    for variable, value in os.environ.items():
        is_ours = variable.upper().startswith(PREFIX) and not is_service_link(variable, value)
        if is_ours and variable != PREFIX + "CONFIG":
            _require_known(variable[len(PREFIX) :].lower(), variable, PREFIX)
    from_file = _read_file(Path(file).expanduser()) if file else {}
    try:
        from_environment = _Variables(Settings)()
        ours = from_file | from_environment
        url = ours.get("redis_url")
        settings = Settings(**(celery_urls(url and str(url), DEFAULT_URL) | ours))
    except UnreadableVariable as error:
        raise SettingsError(f"{error}: a table of names is written as a JSON object") from None
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        where = PREFIX + name.upper() if name in from_environment else f"{name} in {file}"
        inside = ".".join(str(part) for part in fault["loc"][1:] if not str(part).startswith("<"))
        where += f": {inside}" if inside else ""
        raise SettingsError(f"{where}: {fault['msg'].removeprefix('Value error, ')}") from None
    settings.preloaded()
    return settings


def _require_known(name: str, shown: str, prefix: str = "") -> None:
    if name not in Settings.model_fields:
        near = get_close_matches(
            name.lower().removeprefix(PREFIX.lower()), Settings.model_fields, 1
        )
        hint = f"; did you mean {prefix + near[0].upper() if prefix else near[0]}?" if near else ""
        raise SettingsError(f"{shown} is not a setting{hint}")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{PREFIX}CONFIG: cannot read {path} as UTF-8 TOML: {error}") from None

    def beside(source: Any, is_path: bool) -> Any:
        """A relative path starts at the file's folder. What names no such path is a Hub id."""
        if isinstance(source, dict) and "source" in source:
            return source | {"source": beside(source["source"], is_path)}
        if not isinstance(source, str) or source in ("", TOY):
            return source
        local = path.parent / Path(source).expanduser()
        return str(local.absolute()) if is_path or source[0] == "." or local.exists() else source

    values = {}
    for key, value in written.items():
        name = key.lower()
        _require_known(name, f"{quoted(key)} in {path}")
        if name in values:
            raise SettingsError(f"{name} is set twice in {path}")
        is_path = name in ("prompt_bank", "banks", "cache_dir")
        if name in ("classifiers", "rerankers", "banks") and isinstance(value, dict):
            value = {each: beside(source, is_path) for each, source in value.items()}
        elif is_path or name in ("classifier", "reranker"):
            value = beside(value, is_path)
        values[name] = value
    return values
