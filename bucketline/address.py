"""Where Redis is: one URL form for the client, the worker and the command line."""

from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import ExponentialBackoff, NoBackoff

DEFAULT_URL = "redis://localhost:6379/0"
SOCKET_SECONDS = 5.0
# After a failover, an address leads to the new primary, and its old connections to a replica.
NOT_PRIMARY = (redis.ReadOnlyError, redis.exceptions.MasterDownError)
RECONNECT = (redis.ConnectionError, redis.TimeoutError, *NOT_PRIMARY)
# One retry, on a new connection, covers a pooled one that went stale. Callers own longer waits.
_ONCE: tuple[Any, ...] = (NoBackoff(), 1, (redis.ConnectionError, *NOT_PRIMARY))
_FOR_EVER: tuple[Any, ...] = (ExponentialBackoff(1, 0.01), -1, RECONNECT)
_OPTIONS = {
    "redis": (),
    "rediss": ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"),
    "sentinel": ("master_name", "sentinel_password"),
}


@dataclass(frozen=True)
class Address:
    """A parsed Redis URL. It prints without its password."""

    scheme: str
    hosts: tuple[tuple[str, int], ...]
    db: int
    username: str | None
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raise `ValueError`, never quoting the URL, if it is not one."""
        try:
            parts = list(map(urlsplit, url.replace(";sentinel:", "\nsentinel:").split("\n")))
            scheme = parts[0].scheme
            port = 26379 if scheme == "sentinel" else 6379
            hosts = tuple((part.hostname or "localhost", part.port or port) for part in parts)
            db = max(int(part.path.strip("/") or 0) for part in parts)
            allowed = _OPTIONS[scheme]
            if any(part.fragment or "@" in part.query for part in parts):
                raise ValueError
        except (KeyError, ValueError):
            raise ValueError(
                "expected redis://[user:password@]host[:port][/db], or the same with rediss:// or "
                "sentinel://; percent-encode any / ? # or @ in a password"
            ) from None
        options = {name: value for part in parts for name, value in parse_qsl(part.query)}
        if options.keys() - set(allowed):
            raise ValueError(
                f"a {scheme}:// URL takes these options: {', '.join(allowed) or 'none'}"
            )
        if scheme == "sentinel" and "master_name" not in options:
            raise ValueError("a sentinel:// URL needs ?master_name=NAME")
        username, password = parts[0].username, parts[0].password
        return cls(
            scheme,
            hosts,
            db,
            unquote(username or "") or None,
            unquote(password or "") or None,
            options,
        )

    def __str__(self) -> str:
        return self.url()

    def url(self, credentials: str = "") -> str:
        return ";".join(
            f"{self.scheme}://{credentials}{f'[{host}]' if ':' in host else host}:{port}/{self.db}"
            for host, port in self.hosts
        )

    @property
    def tls(self) -> dict[str, Any]:
        """redis-py's TLS arguments. The certificate and host name are checked unless turned off."""
        if self.scheme != "rediss":
            return {}
        check = self.options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        return self.options | {"ssl_cert_reqs": check, "ssl_check_hostname": check != "none"}

    @property
    def sentinel(self) -> dict[str, Any]:
        """redis-py's arguments for talking to the sentinels themselves."""
        return {"password": self.options.get("sentinel_password"), "socket_timeout": 1.0}

    def connect(self, patient: bool = False) -> redis.Redis:
        """A `patient` client retries each command until Redis answers."""
        retry = redis.retry.Retry(*(_FOR_EVER if patient else _ONCE))
        client: redis.Redis = self._connect(redis, retry)
        return client

    def connect_async(self) -> redis.asyncio.Redis:
        client: redis.asyncio.Redis = self._connect(
            redis.asyncio, redis.asyncio.retry.Retry(*_ONCE)
        )
        return client

    def _connect(self, library: Any, retry: Any) -> Any:
        common = {
            "db": self.db,
            "username": self.username,
            "password": self.password,
            "protocol": 2,
            "socket_timeout": SOCKET_SECONDS,
            "socket_connect_timeout": SOCKET_SECONDS,
            "socket_keepalive": True,
            "retry": retry,
        }
        if self.scheme == "sentinel":
            sentinel = library.Sentinel(self.hosts, sentinel_kwargs=self.sentinel)
            return sentinel.master_for(self.options["master_name"], max_connections=2**16, **common)
        host, port = self.hosts[0]
        pool = library.BlockingConnectionPool(
            connection_class=library.SSLConnection if self.tls else library.Connection,
            max_connections=256,
            timeout=None,
            host=host,
            port=port,
            **common,
            **self.tls,
        )
        return library.Redis.from_pool(pool)
