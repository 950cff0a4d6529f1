"""Where Redis is. redis-py reads the URL; Celery's spellings are first put into its terms."""

import re
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import ExponentialBackoff, NoBackoff
from redis.connection import parse_url

DEFAULT_URL = "redis://localhost:6379/0"
SOCKET_SECONDS = 5.0
# After a failover, an address leads to the new primary, and its old connections to a replica.
NOT_PRIMARY = (redis.ReadOnlyError, redis.exceptions.MasterDownError)
RECONNECT = (redis.ConnectionError, redis.TimeoutError, *NOT_PRIMARY)
# One retry, on a new connection, covers a pooled one that went stale. Callers own longer waits.
_ONCE: tuple[Any, ...] = (NoBackoff(), 1, (redis.ConnectionError, *NOT_PRIMARY))
_FOR_EVER: tuple[Any, ...] = (ExponentialBackoff(1, 0.01), -1, RECONNECT)
_CLASSES = {"rediss": "SSLConnection", "unix": "UnixDomainSocketConnection"}
# A URL shared with other code may set these, but replies must stay bytes, and pools are ours.
_IGNORED = (
    *("decode_responses", "encoding", "encoding_errors", "protocol", "legacy_responses"),
    *("connection_class", "max_connections", "timeout"),
)
_SENTINELS_OWN = ("master_name", "sentinel_password")
_LOOPBACK = ("127.0.0.1", "::1")
_EXPECTED = (
    "expected redis://[user:password@]host[:port][/db], or a rediss://, unix:// or sentinel:// "
    "URL; percent-encode any / ? # or @ in a password"
)


@dataclass(frozen=True)
class Address:
    """A parsed Redis URL. It prints without its password."""

    scheme: str
    hosts: tuple[tuple[str, int], ...]  # none for a socket
    db: int
    options: dict[str, Any] = field(repr=False)  # redis-py's, with the credentials

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Raise `ValueError`, never quoting the URL, if it is not one."""
        scheme = url.partition("://")[0].lower()
        scheme = "unix" if scheme in ("redis+socket", "socket") else scheme
        try:
            parts = [_read(scheme, part) for part in re.split(";(?=sentinel://)", url)]
        except ValueError as error:
            names_an_option = str(error).startswith("Invalid value for")
            raise ValueError(str(error) if names_an_option else _EXPECTED) from None
        port = 26379 if scheme == "sentinel" else 6379
        hosts = tuple((part.pop("host", "localhost"), part.pop("port", port)) for part in parts)
        db = max(part.pop("db", 0) for part in parts)
        options = {
            name: value
            for part in reversed(parts)
            for name, value in part.items()
            if name not in _IGNORED
        }
        address = cls(scheme, () if scheme == "unix" else hosts, db, options)
        address._require_usable()
        return address

    def _require_usable(self) -> None:
        if self.scheme == "sentinel" and "master_name" not in self.options:
            raise ValueError("a sentinel:// URL needs ?master_name=NAME")
        if self.scheme == "unix" and "path" not in self.options:
            raise ValueError("a unix:// URL needs a path, as in unix:///run/redis.sock")
        try:
            self._connection_class(redis)(**self._arguments())  # this does not connect
        except (TypeError, ValueError, redis.RedisError) as error:
            unknown = re.search(r"argument ('\w+')", str(error))
            option = f"the option {unknown[1]}" if unknown else "one of the options"
            raise ValueError(f"redis-py does not take {option} of this URL") from None

    def __str__(self) -> str:
        return self.url()

    def url(self, credentials: str = "") -> str:
        if self.scheme == "unix":
            return f"unix://{credentials}{self.options['path']}?db={self.db}"
        return ";".join(
            f"{self.scheme}://{credentials}{f'[{host}]' if ':' in host else host}:{port}/{self.db}"
            for host, port in self.hosts
        )

    def in_database(self, db: int) -> "Address":
        return replace(self, db=db)

    @property
    def server(self) -> object:
        """Equal for two addresses of one server, as far as their text can tell."""
        hosts = {("localhost" if host in _LOOPBACK else host, port) for host, port in self.hosts}
        return hosts, self.options.get("path"), self.options.get("master_name")

    @property
    def tls(self) -> dict[str, Any]:
        """redis-py's TLS arguments. The certificate and host name are checked unless turned off."""
        if self.scheme != "rediss":
            return {}
        given = {name: value for name, value in self.options.items() if name.startswith("ssl_")}
        check = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        return {"ssl_check_hostname": check != "none"} | given | {"ssl_cert_reqs": check}

    @property
    def sentinel(self) -> dict[str, Any]:
        """redis-py's arguments for talking to the sentinels themselves."""
        return {"password": self.options.get("sentinel_password"), "socket_timeout": 1.0}

    def connect(self, patient: bool = False) -> redis.Redis:
        """A `patient` client retries each command until Redis answers."""
        retry = redis.retry.Retry(*(_FOR_EVER if patient else _ONCE))
        pool = {"max_connections": 256 if patient else 64, "timeout": None}
        client: redis.Redis = self._connect(redis, retry, redis.BlockingConnectionPool, pool)
        return client

    def connect_async(self) -> redis.asyncio.Redis:
        retry, pool = redis.asyncio.retry.Retry(*_ONCE), {"max_connections": 2**16}
        client: redis.asyncio.Redis = self._connect(
            redis.asyncio, retry, redis.asyncio.ConnectionPool, pool
        )
        return client

    def _connect(self, library: Any, retry: Any, pool_class: Any, pool: dict[str, Any]) -> Any:
        arguments = self._arguments() | {"retry": retry}
        if self.scheme == "sentinel":
            sentinel = library.Sentinel(self.hosts, sentinel_kwargs=self.sentinel)
            name = self.options["master_name"]
            return sentinel.master_for(name, max_connections=2**16, **arguments)
        if self.hosts:
            arguments["host"], arguments["port"] = self.hosts[0]
        kind = self._connection_class(library)
        return library.Redis.from_pool(pool_class(connection_class=kind, **pool, **arguments))

    def _connection_class(self, library: Any) -> Any:
        return getattr(library, _CLASSES.get(self.scheme, "Connection"))

    def _arguments(self) -> dict[str, Any]:
        not_passed = _SENTINELS_OWN if self.scheme == "sentinel" else ()
        return {
            "db": self.db,
            "protocol": 2,
            "socket_timeout": SOCKET_SECONDS,
            "socket_connect_timeout": SOCKET_SECONDS,
            **({"socket_keepalive": True} if self.hosts else {}),
            **{name: value for name, value in self.options.items() if name not in not_passed},
            **self.tls,
        }


def _read(scheme: str, url: str) -> dict[str, Any]:
    rest = url.partition("://")[2]
    url = f"{'redis' if scheme == 'sentinel' else scheme}://{rest}"
    # A password cut short by / ? or # would be taken for a host or an option, and so be shown.
    parts = urlsplit(url)
    path = "" if scheme == "unix" else parts.path
    if "@" in path + parts.fragment + re.sub("=[^&]*", "", parts.query):
        raise ValueError
    read: dict[str, Any] = parse_url(re.sub(r"(?<=[?&])virtual_host=", "db=", url))  # type: ignore[no-untyped-call]
    return read
