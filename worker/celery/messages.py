"""Reading a queued message. Whatever the bytes, the outcome is a `Message` or `Unreadable`."""

import json
import re
import zlib
from binascii import a2b_base64
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from bucketline.errors import InvalidJob, JobTooLarge, quoted
from bucketline.jobs import Limits
from bucketline.wire import ENQUEUED

MOST_NESTED = 200  # where `from_json` stops
MOST_VALUES = 1_000_000
LONGEST_NAME = 1024
CUT_ENDS = 65_536  # how much of each end of an oversized message `claim.lua` sends
_EARLIEST, _LATEST = 1e9, 1e10  # a time outside these is not in seconds since 1970
_CANVAS = ("callbacks", "errbacks", "chain", "chord")
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Unreadable(InvalidJob):
    """The message is no job for this node. Producers see it as `InvalidJob`."""

    dead_letter = True


@dataclass(slots=True)
class Message:
    """Filled in as far as the bytes could be read."""

    id: str = ""
    task: str = ""
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)
    canvas: dict[str, Any] | None = None  # callbacks, errbacks, chain and chord, if it has any
    eta: float | None = None
    expires: float | None = None
    time_limit: float | None = None
    body_bytes: int = 0
    is_envelope: bool = False  # it is a message of some Celery app, if not one that we can read

    @property
    def enqueued(self) -> float | None:
        """Since when it has waited, by its producer's clock. Waiting for its eta does not count."""
        stamp = self.headers.get(ENQUEUED)
        if isinstance(stamp, (int, float)) and _EARLIEST < stamp < _LATEST:
            return max(stamp, self.eta or 0)
        return None

    @property
    def mapped_task(self) -> str | None:
        """The task that one of Celery's built-in tasks calls, or waits to send."""
        given = (*self.args[:2], self.kwargs.get("task"), self.kwargs.get("callback"))
        names = (each.get("task") for each in given if isinstance(each, dict))
        found = next((name for name in names if isinstance(name, str)), None)
        return found if self.task.startswith("celery.") else None

    def is_foreign(self, tasks: Container[str]) -> bool:
        """Whether it is for another app's worker. What no worker could read is not."""
        if not self.task.startswith("celery."):
            return self.task not in tasks if self.task else self.is_envelope
        # Every app has these.
        if not (self.args or self.kwargs):  # it is pickled, or cleans up that app's results
            return True
        return (self.mapped_task or self.task) not in tasks

    def read(self, raw: bytes, limits: Limits) -> None:
        """Raises `Unreadable`, or `JobTooLarge` for a compressed body that grows past the limit."""
        envelope = self._read_envelope(raw)
        packed = _body(envelope, self.headers, limits)
        body, self.body_bytes = _parse(packed, "the body"), len(packed)
        if isinstance(body, dict):  # protocol 1 keeps everything in the body
            options = {key: value for key, value in body.items() if key not in ("args", "kwargs")}
            self._read_headers({"group": body.get("taskset")} | options | self.headers)
            body = [body.get("args"), body.get("kwargs"), options]
        if not self.id or not self.task:
            raise Unreadable(f"the message has no {'task name' if self.id else 'id'}")
        if not isinstance(body, list) or len(body) not in (2, 3):
            raise Unreadable("the body must be [args, kwargs, embed]")
        if len(body) == 3 and body[2] != {}:
            self._read_canvas(_typed(body[2], dict, "embed"))
        self.args, self.kwargs = _typed(body[0], list, "args"), _typed(body[1], dict, "kwargs")
        self._read_options()

    def read_ends(self, raw: bytes) -> None:
        """Find the id and the canvas of a message that must not be read whole.

        The body is one long string, so the two ends of a message, joined, are still JSON.
        """
        with suppress(Unreadable, ValueError):
            ends = raw[:CUT_ENDS] + raw[-CUT_ENDS:] if len(raw) > 2 * CUT_ENDS else raw
            body = _typed(self._read_envelope(ends).get("body"), str, "body")
            tail = a2b_base64(body[-CUT_ENDS * 3 // 4 :])
            if (start := tail.rfind(b', {"callbacks":')) >= 0:
                self._read_canvas(_parse(tail[start + 1 : -1], "embed"))

    def _read_envelope(self, raw: bytes) -> dict[str, Any]:
        try:
            envelope: dict[str, Any] = _typed(_parse(raw, "the message"), dict, "the message")
        except Unreadable:
            # Broken or cut-off JSON may still show whose job it was.
            if found := re.search(rb'"headers": ?\{[^{}]{0,4096}?"id": ?"([\w.:-]{1,200})"', raw):
                self.id = found[1].decode()
            raise
        self.is_envelope = isinstance(envelope.get("body"), str)
        self._read_headers(_typed(envelope.get("headers"), dict, "headers"))
        return envelope

    def _read_headers(self, headers: dict[str, Any]) -> None:
        try:
            self.id = _name(headers, "id")
        finally:  # whose message it is matters even if its id is bad
            self.task = _name(headers, "task")
        for key in ("group", "parent_id", "root_id"):
            if key in headers:
                _name(headers, key)
        self.headers = headers

    def _read_canvas(self, embed: dict[str, Any]) -> None:
        canvas = {key: embed[key] for key in _CANVAS if embed.get(key)}
        for key, value in canvas.items():
            for signature in [value] if key == "chord" else _typed(value, list, key):
                if not _name(_typed(signature, dict, key), "task"):
                    raise Unreadable(f"{key}: a signature has no task name")
        self.canvas = canvas or None

    def _read_options(self) -> None:
        headers = self.headers
        if headers.get("eta") or headers.get("expires"):
            self.eta, self.expires = _moment(headers, "eta"), _moment(headers, "expires")
        if (limits := headers.get("timelimit")) is None:
            return
        limits = _typed(limits, list, "timelimit")
        if given := [limit for limit in limits if limit]:
            if not all(isinstance(limit, int | float) and 0 < limit < 1e12 for limit in given):
                raise Unreadable("timelimit must hold numbers of seconds")
            self.time_limit = min(given)


def _typed(value: Any, kind: type, what: str) -> Any:
    """Producers send null for an empty list or object, and PHP sends one for the other."""
    if isinstance(value, kind):
        return value
    if value is None or value == [] or value == {}:
        return kind()
    raise Unreadable(f"{what} must be {_KINDS[kind]}")


def _name(headers: dict[str, Any], key: str) -> str:
    name = headers.get(key)
    if name is None:
        return ""
    if not isinstance(name, str) or len(name) > LONGEST_NAME or not name.isprintable():
        raise Unreadable(f"{key} must be a printable string of at most {LONGEST_NAME} characters")
    return name


def _moment(headers: dict[str, Any], key: str) -> float | None:
    if not (written := headers.get(key)):
        return None
    try:
        moment = datetime.fromisoformat(written)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except TypeError, ValueError, OverflowError:
        raise Unreadable(f"{key} must be an ISO 8601 time") from None


def _body(envelope: dict[str, Any], headers: dict[str, Any], limits: Limits) -> bytes:
    content_type = _typed(envelope.get("content-type"), str, "content-type")
    if content_type.partition(";")[0] not in ("application/json", ""):
        raise Unreadable(f"content-type is {quoted(content_type)}; only application/json is read")
    text: str = _typed(envelope.get("body"), str, "body")
    encoding = _typed(envelope.get("properties"), dict, "properties").get("body_encoding")
    compression = headers.get("compression")
    if compression not in (None, "application/x-gzip"):
        raise Unreadable(f"compression is {quoted(compression)}; only gzip and zlib are read")
    try:
        is_plain = encoding != "base64" and text.lstrip()[:1] in ("[", "{")
        body = text.encode() if is_plain else a2b_base64(text)
        if compression:
            body = zlib.decompressobj().decompress(body, limits.max_message_bytes + 1)
            limits.require("max_message_bytes", len(body), "bytes in the unpacked body, at least")
    except ValueError, zlib.error:
        raise Unreadable("the body is not valid base64, or does not unpack") from None
    return body


def _parse(data: bytes, what: str) -> Any:
    if len(data) > MOST_VALUES:
        _require_modest(data, what)
    try:
        return from_json(data)
    except ValueError:
        _require_modest(data, what)
    try:  # `json` is slower, but takes a byte order mark and half of a surrogate pair
        return json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        cause = (
            f"{error.msg} at {error.pos}"
            if isinstance(error, json.JSONDecodeError)
            else "bad UTF-8 or a huge number"
        )
        raise Unreadable(f"{what} is not JSON: {cause}") from None


def _require_modest(data: bytes, what: str) -> None:
    """Measure JSON before parsing it: a few megabytes of brackets make gigabytes of lists."""
    import numpy as np

    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    codes = codes[~(np.bitwise_xor.accumulate(quotes) | quotes)]
    if len(codes) > MOST_VALUES:
        raise JobTooLarge(f"{what} holds more than {MOST_VALUES} JSON brackets and commas")
    steps = np.isin(codes, list(b"[{")).astype(np.int32) - np.isin(codes, list(b"]}"))
    if steps.cumsum().max(initial=0) > MOST_NESTED:
        raise Unreadable(f"{what} is nested more than {MOST_NESTED} deep")
