"""Messages as real producers send them, and as broken ones do."""

import base64
import json
import pickle
import zlib

from tests.support.jobs import draw

TASK, KWARGS = draw()["task"], draw()["kwargs"]
POSITIONAL = list(KWARGS.values())


def envelope(job_id, body=([], KWARGS, {}), headers=(), **changes):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    whole = {
        "body": base64.b64encode(data).decode(),
        "content-type": "application/json",
        "headers": None if headers is None else {"task": TASK, "id": job_id} | dict(headers),
        "properties": {
            "body_encoding": "base64",
            "delivery_info": {"exchange": "wrong", "routing_key": "wrong"},
        },
    }
    return json.dumps(whole | changes).encode()


READABLE = {
    "protocol 1": lambda i: envelope(
        i, {"id": i, "task": TASK, "args": [], "kwargs": KWARGS, "eta": None}, None
    ),
    "protocol 1, Go's zero time": lambda i: envelope(
        i, {"id": i, "task": TASK, "args": POSITIONAL, "eta": "0001-01-01T00:00:00Z"}, None
    ),
    "null kwargs": lambda i: envelope(i, [POSITIONAL, None, {}]),
    "list for kwargs": lambda i: envelope(i, [POSITIONAL, [], None]),
    "null args": lambda i: envelope(i, [None, KWARGS, {"callbacks": None, "chain": None}]),
    "two elements": lambda i: envelope(i, [[], KWARGS]),
    "no properties": lambda i: envelope(i, properties=None),
    "plain body": lambda i: envelope(i, properties={}).replace(
        base64.b64encode(json.dumps([[], KWARGS, {}]).encode()),
        json.dumps(json.dumps([[], KWARGS, {}]))[1:-1].encode(),
    ),
    "compressed": lambda i: envelope(
        i,
        zlib.compress(json.dumps([[], KWARGS, {}]).encode()),
        {"compression": "application/x-gzip"},
    ),
    "null time limits": lambda i: envelope(i, headers={"timelimit": [None, None], "eta": None}),
}
WITHOUT_ID = {
    "empty": b"",
    "not JSON": b"hello",
    "not UTF-8": b"\xff\xfe\x00\x80",
    "a list": b"[1]",
    "no id": envelope(None),
    "a number for an id": envelope(7),
    "half a surrogate for an id": envelope("\ud800"),
    "deep": b"[" * 100_000,
}
WITH_ID = {
    "pickle": lambda i: envelope(
        i, pickle.dumps([[], KWARGS, {}]), **{"content-type": "application/x-python-serialize"}
    ),
    "body not JSON": lambda i: envelope(i, b"{oops"),
    "body not base64": lambda i: envelope(i).replace(b'"body": "', b'"body": "\xc3\xa9'),
    "cut off": lambda i: envelope(i)[:-20],
    "one element": lambda i: envelope(i, [[]]),
    "string for kwargs": lambda i: envelope(i, [[], "x", {}]),
    "deep body": lambda i: envelope(i, b'[[],{"a":' + b"[" * 5000 + b"]" * 5000 + b"},{}]"),
    "huge number": lambda i: envelope(i, b'[[],{"a":' + b"9" * 10_000 + b"},{}]"),
    "bad eta": lambda i: envelope(i, headers={"eta": "tomorrow"}),
    "bad time limit": lambda i: envelope(i, headers={"timelimit": ["a", 1]}),
    "bad chain": lambda i: envelope(i, [[], KWARGS, {"chain": [3]}]),
}
UNKNOWN = {"unknown task": lambda i: envelope(i, headers={"task": "tasks.nothing"})}
