"""What a request must pass before it may become jobs: its key, the gateway's load, and its size."""

import hmac
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request

from bucketline.jobs import Limits
from worker.gateway.api import HttpError

_BYTES_A_PLACE = 2**19


class Door:
    def __init__(self, keys: Sequence[str], limits: Limits, places: int) -> None:
        self._keys = [key.encode() for key in keys]
        self._limits, self._places = limits, places
        self._taken = 0

    def require_key(self, request: Request) -> None:
        if not self._keys:
            # A browser sends this with every POST. Any site's page could otherwise use loopback.
            if "origin" in request.headers:
                raise HttpError(
                    403, "a request from a web page needs BUCKETLINE_API_KEYS to be set"
                )
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        offered = given.strip().encode("latin-1")
        is_known = any(hmac.compare_digest(offered, key) for key in self._keys)
        if scheme.lower() != "bearer" or not is_known:
            raise HttpError(401, "send one of the gateway's keys, as Authorization: Bearer KEY")

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Holds one place, and yields a function that takes more. A request that is in stays in."""
        if self._taken >= self._places:
            raise HttpError(429, f"the gateway is full (--max-jobs is {self._places})")
        held = 0

        def take(count: int) -> None:
            nonlocal held
            held += count
            self._taken += count

        take(1)
        try:
            yield take
        finally:
            self._taken -= held

    async def read(self, request: Request, take: Callable[[int], None]) -> dict[str, Any]:
        """A large body takes more places, so that they bound memory too."""
        declared = int(request.headers.get("content-length", 0))
        self._require_size(declared)
        take(counted := declared // _BYTES_A_PLACE)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > declared:  # it comes in chunks, with no length
                self._require_size(len(body))
                take(more := len(body) // _BYTES_A_PLACE - counted)
                counted += more
        try:
            fields = json.loads(body, parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise HttpError(400, "the body must be a JSON object")
        return fields

    def _require_size(self, size: int) -> None:
        self._limits.require("max_message_bytes", size, "bytes in the body")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number
