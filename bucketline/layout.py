"""Where a Celery app keeps its queues and results in Redis, as its settings decide."""

import json
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bucketline import wire
from bucketline.address import Address
from bucketline.errors import hint, quoted

TransportOptions = Mapping[str, Any] | str  # a string is JSON
_LAYOUT_OPTIONS = ("global_keyprefix", "priority_steps", "sep")
# These move no key, so an app's own options can be pasted in whole.
_HARMLESS_OPTIONS = (
    *("visibility_timeout", "queue_order_strategy", "ack_emulation", "polling_interval"),
    *("unacked_key", "unacked_index_key", "unacked_mutex_key", "unacked_mutex_expire"),
    *("unacked_restore_limit", "fanout_prefix", "fanout_patterns", "client_name"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_keepalive_options"),
    *("max_connections", "health_check_interval", "retry_on_timeout", "retry_policy"),
    *("max_retries", "interval_start", "interval_step", "interval_max", "result_chord_ordered"),
)
_FOR_THE_URL = {"master_name": "master_name", "sentinel_kwargs": "sentinel_password"}


@dataclass(frozen=True)
class Layout:
    prefix: str = ""  # of every key but the results
    steps: tuple[int, ...] = wire.PRIORITY_STEPS
    sep: str = wire.PRIORITY_SEPARATOR
    result_prefix: str = ""
    db: int = 0
    result_db: int = 0

    @classmethod
    def of(
        cls,
        broker: Address,
        result_url: str | None,
        transport_options: TransportOptions,
        result_transport_options: TransportOptions,
    ) -> "Layout":
        """Raises `ValueError`, which starts with the name of the argument at fault."""
        name = "transport_options"
        try:
            options = read_options(transport_options)
            name = "result_transport_options"
            result_prefix = read_options(result_transport_options).get("global_keyprefix", "")
            name = "result_url"
            result_db = database_on(broker, result_url) if result_url else broker.db
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if result_prefix and result_prefix[-1] not in ":_-.":  # as Celery does
            result_prefix += "_"
        return cls(
            options.get("global_keyprefix", ""),
            tuple(options.get("priority_steps", cls.steps)),
            options.get("sep", cls.sep),
            result_prefix,
            broker.db,
            result_db,
        )

    def step(self, priority: int) -> int:
        """The step whose list kombu gives to a priority from 0 to 9."""
        return self.steps[bisect(self.steps, priority) - 1]

    def lists(self, queue: str) -> dict[int, str]:
        """Each step that a priority can reach, most urgent first, with the key of its list."""
        steps = sorted(set(map(self.step, range(10))))
        return dict(zip(steps, wire.queue_lists(self.prefix + queue, steps, self.sep), strict=True))

    def list_for(self, queue: str, priority: int) -> str:
        return wire.queue_lists(self.prefix + queue, [self.step(priority)], self.sep)[0]

    def queue_of(self, key: str) -> str:
        name = key.removeprefix(self.prefix)
        endings = (f"{self.sep}{step}" for step in reversed(self.steps) if step)
        return name.removesuffix(next(filter(name.endswith, endings), ""))

    def own(self, name: str) -> str:
        """One of Bucketline's own keys."""
        return f"{self.prefix}bucketline:{name}"

    @cached_property
    def results(self) -> str:
        """What stands before a job's id in the key of its result."""
        return self.result_prefix + wire.RESULT_PREFIX

    @property
    def results_place(self) -> str:
        return f"{self.results}<id> of database {self.result_db}"

    @cached_property
    def lua(self) -> str:
        """What `scripts.SHARED` needs to know."""
        apart = self.result_db != self.db
        return (
            f"local OWN, RESULT = {_lua_string(self.own(''))}, {_lua_string(self.results)}\n"
            f"local DB, RESULT_DB = {self.db}, {self.result_db if apart else 'nil'}\n"
        )


def database_on(broker: Address, url: str) -> int:
    """The database of a URL that must name the broker's server."""
    address = Address.parse(url)
    if address.server != broker.server:
        raise ValueError(
            f"{address} must be a database of the broker's server, {broker}, so that one step "
            "can store a result and end its job"
        )
    return address.db


def read_options(given: TransportOptions) -> dict[str, Any]:
    """Those of Celery's transport options that say where keys are, checked."""
    try:
        options = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        options = None
    if not isinstance(options, Mapping):
        raise ValueError('must be an object, in JSON such as {"global_keyprefix": "shop:"}')
    for name in options:
        if name in _FOR_THE_URL:
            raise ValueError(f"{name} goes in the Redis URL, as ?{_FOR_THE_URL[name]}=...")
        if name not in _LAYOUT_OPTIONS + _HARMLESS_OPTIONS:
            near = hint(name, _LAYOUT_OPTIONS + _HARMLESS_OPTIONS)
            raise ValueError(f"{quoted(name)} is not an option{near}")
    read = {name: options[name] for name in _LAYOUT_OPTIONS if options.get(name) is not None}
    for name in ("global_keyprefix", "sep"):
        if not isinstance(read.get(name, ""), str):
            raise ValueError(f"{name} must be a string")
    if "priority_steps" in read:
        read["priority_steps"] = _steps(read["priority_steps"])
    return read


def _steps(steps: object) -> list[int]:
    found = list(steps) if isinstance(steps, Sequence) else []
    is_whole = all(type(step) is int and step >= 0 for step in found)
    if not found or not is_whole or found != sorted(set(found)):
        raise ValueError("priority_steps must be rising whole numbers, such as [0, 3, 6, 9]")
    return found


def _lua_string(text: str) -> str:
    return "'" + "".join(f"\\{byte:03}" for byte in text.encode()) + "'"
