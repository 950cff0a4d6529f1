"""How to send a job. None of this changes its answer."""

import math
import re
import sys
import time
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

from bucketline.errors import InvalidJob, hint
from bucketline.values import plain, unwrapped

Seconds = float | timedelta
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[ -~]{0,200})?")
_TRACESTATE = re.compile(r"[\t -~]{1,8192}")


class Options(TypedDict, total=False):
    timeout: Seconds | None  # to wait for a result; None is for ever
    queue: str
    priority: int  # 0, the most urgent, to 9
    expires: Seconds | datetime | None  # from now, or a time, by which it must have started
    idempotency_key: str | UUID | None
    dead_letter: bool  # False keeps no message for replay if the job cannot be run
    traceparent: str | None  # W3C trace context; by default OpenTelemetry's current span
    tracestate: str | None


class Delivery(NamedTuple):
    """`Options`, checked and in plain values."""

    timeout: float | None
    queue: str
    priority: int
    expires: float | datetime | None
    idempotency_key: object
    headers: dict[str, Any]

    @classmethod
    def of(cls, options: Options) -> "Delivery":
        if unknown := options.keys() - Options.__annotations__:
            name = min(unknown)
            raise TypeError(f"unknown option {name!r}{hint(name, Options.__annotations__)}")
        queue, priority = plain(options["queue"]), plain(options.get("priority", 0))
        if not isinstance(queue, str) or not queue:
            raise InvalidJob("queue: must be a name")
        if not isinstance(priority, int) or not 0 <= priority <= 9:
            raise InvalidJob("priority: must be a whole number from 0, the most urgent, to 9")
        expires = options.get("expires")
        if expires is not None and not isinstance(expires := unwrapped(expires), datetime):
            expires = seconds(expires, "expires")
        headers: dict[str, Any] = trace_headers(options) or _current_trace()
        if not options.get("dead_letter", True):
            headers["dead_letter"] = False
        key = plain(options.get("idempotency_key"))
        return cls(seconds(options["timeout"], "timeout"), queue, priority, expires, key, headers)

    def expiry(self) -> datetime | None:
        """When a job that is sent now expires."""
        if self.expires is None or self.expires == math.inf:
            return None
        try:
            if isinstance(self.expires, datetime):
                return self.expires.astimezone(timezone.utc)
            return datetime.fromtimestamp(time.time() + self.expires, timezone.utc)
        except (OverflowError, ValueError, OSError):
            raise InvalidJob("expires: is too far from now") from None


def seconds(value: object, name: str) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) and isinstance(value := unwrapped(value), timedelta):
        return value.total_seconds()
    if not isinstance(value, int | float) or math.isnan(value):
        raise InvalidJob(f"{name}: must be a number of seconds, or a timedelta")
    return value


def trace_headers(carrier: Mapping[str, Any]) -> dict[str, str]:
    """The W3C trace context among some headers. As the standard asks, a bad one is dropped."""
    parent, state = carrier.get("traceparent"), carrier.get("tracestate")
    if not isinstance(parent, str) or not _TRACEPARENT.fullmatch(parent):
        return {}
    has_state = isinstance(state, str) and _TRACESTATE.fullmatch(state)
    return {"traceparent": parent} | ({"tracestate": str(state)} if has_state else {})


def _current_trace() -> dict[str, str]:
    """A program that has not imported OpenTelemetry has no span."""
    if "opentelemetry.trace" not in sys.modules:
        return {}
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers
