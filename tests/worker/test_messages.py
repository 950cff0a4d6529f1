import json
import tracemalloc
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketline.errors import JobTooLarge
from bucketline.jobs import Limits
from tests.support.messages import KWARGS, TASK, envelope
from worker.celery.messages import Message, Unreadable

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["task", "id", "args", "chain", "chord", "eta"]), inner)
    ),
    max_leaves=8,
)
HEADERS = ["id", "task", "eta", "expires", "timelimit", "group", "compression", "root_id"]
damaged = st.one_of(
    st.binary(),
    st.builds(lambda body: envelope("j", body), values),
    st.builds(lambda embed: envelope("j", [[], {}, embed]), values),
    st.builds(
        lambda name, value: envelope("j", headers={name: value}), st.sampled_from(HEADERS), values
    ),
    st.builds(
        lambda name, value: json.dumps(json.loads(envelope("j")) | {name: value}).encode(),
        st.sampled_from(["body", "headers", "properties", "content-type"]),
        values,
    ),
    st.builds(
        lambda at, byte: envelope("j")[:at] + byte + envelope("j")[at + 1 :],
        st.integers(0, 300),
        st.binary(max_size=1),
    ),
)


@given(st.lists(damaged, min_size=5, max_size=5))
def test_any_bytes_are_a_whole_message_or_unreadable(raws):
    for raw in raws:
        Message().read_ends(raw)
        message = Message()
        with suppress(Unreadable):
            message.read(raw, Limits())
            assert message.id
            assert (type(message.args), type(message.kwargs)) == (list, dict)
        assert message.id.isprintable()


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["plain", "after a byte order mark"])
def test_json_may_be_nested_200_deep_and_no_more(start):
    def read(depth):
        Message().read(
            envelope("j", start + b"[%s,{}]" % (b"[" * depth + b"0" + b"]" * depth)), Limits()
        )

    read(199)
    for depth in (200, 100_000):
        with pytest.raises(Unreadable, match="the body is nested more than 200 deep"):
            read(depth)


def test_brackets_and_commas_in_text_are_not_structure():
    text = '[{,\\"' * 400_000
    message = Message()
    message.read(envelope("j", [[], {"text": text, "end": "\\"}, {}]), Limits())
    assert message.kwargs["text"] == text


@pytest.mark.parametrize(
    "make",
    [
        lambda: envelope("j", b"[[" + b"[]," * 4_000_000 + b"[]],{},{}]"),
        lambda: envelope("j", zlib.compress(b" " * 2**28), {"compression": "application/x-gzip"}),
    ],
    ids=["millions of lists", "a body that unpacks to 256 MiB"],
)
def test_a_message_that_would_fill_memory_is_refused_first(make):
    raw = make()
    tracemalloc.start()
    with pytest.raises(JobTooLarge):
        Message().read(raw, Limits())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 128 * 2**20


@pytest.mark.parametrize("padding", range(4))
def test_the_ends_of_a_huge_message_give_its_id_and_canvas(padding):
    errbacks = [{"task": "on_error", "options": {}}]
    message = Message()
    message.read_ends(
        envelope(
            "j" * (1 + padding),
            [
                [],
                KWARGS | {"x": "y" * (500_000 + padding)},
                {"callbacks": None, "errbacks": errbacks},
            ],
        )
    )
    assert (message.id, message.task, message.canvas) == (
        "j" * (1 + padding),
        TASK,
        {"errbacks": errbacks},
    )
