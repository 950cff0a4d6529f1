"""Values as programs hold them mean what their plain forms do."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils.json import dumps

from bucketline.errors import InvalidJob
from bucketline.jobs import JOBS, Head, parse_line
from bucketline.options import Delivery
from tests.support.jobs import classify, draw, rerank

ID = uuid.UUID(int=2**100 + 7)
Choice = Enum("Choice", {"UNSEEN": "unseen"})
WHOLE_FIELDS = [
    *(lambda n, name=name: draw(**{name: n}) for name in ("frame_index", "epoch", "draw_index")),
    lambda n: draw(seed=n),
    lambda n: draw(episode_uid=n),
    lambda n: rerank(top_n=n),
    lambda n: classify(tasks={"t": {"labels": ["a"], "top_k": n}}),
    lambda n: {"task": "tasks.sample_prompts", "kwargs": {"draws": [draw(seed=n)["kwargs"]]}},
]


def sent(job):
    return parse_line(job).model_dump_json(exclude_defaults=True)


def through_kombu(value):
    return json.loads(dumps(value))


@given(
    st.sampled_from(WHOLE_FIELDS),
    st.sampled_from([np.int64, np.uint64, np.array, Decimal, lambda n: through_kombu(Decimal(n))]),
    st.integers(2**53, 2**63 - 1) | st.integers(1, 9),
)
def test_every_whole_number_is_read_exactly(job, held, number):
    assert sent(job(held(number))) == sent(job(number))


@pytest.mark.parametrize("job", WHOLE_FIELDS)
@pytest.mark.parametrize(
    "value",
    [np.True_, np.float32(1.5), np.array([1, 2]), np.timedelta64(5, "ns"), Decimal("1e999999999")],
    ids=repr,
)
def test_what_is_no_whole_number_is_refused(job, value):
    with pytest.raises(InvalidJob):
        parse_line(job(value))


@pytest.mark.parametrize(
    ("held", "plain"),
    [
        (draw(episode_uid=ID), draw(episode_uid=str(ID))),
        (through_kombu(draw(episode_uid=ID)), draw(episode_uid=str(ID))),
        (draw(episode_uid=np.bytes_(b"ep")), draw(episode_uid="ep")),
        (draw(split=np.str_("unseen"), bank=np.str_("b")), draw(split="unseen", bank="b")),
        (draw(split=Choice.UNSEEN), draw(split="unseen")),
        (rerank(documents=np.array(["a", "b"])), rerank(documents=["a", "b"])),
        (rerank(raw_scores=np.True_), rerank(raw_scores=True)),
        (through_kombu(rerank(b"q", [b"\xc3\xa9"])), rerank("q", ["é"])),
        (
            rerank(documents=[{"text": np.str_("a"), "id": ID, "at": {"x": np.arange(2)}}]),
            rerank(documents=[{"text": "a", "id": str(ID), "at": {"x": [0, 1]}}]),
        ),
        (
            classify(tasks=MappingProxyType({"t": np.array(["a", "b"]), "u": {ID: "d"}})),
            classify(tasks={"t": ["a", "b"], "u": {str(ID): "d"}}),
        ),
        *(
            (
                classify(tasks={"t": {"labels": ["a"], name: held}}),
                classify(tasks={"t": {"labels": ["a"], name: plain}}),
            )
            for name, held, plain in [
                ("cls_threshold", np.float32(0.25), 0.25),
                ("cls_threshold", through_kombu(Decimal("0.3")), 0.3),
                ("examples", np.array([["text", "a"]]), [["text", "a"]]),
            ]
        ),
    ],
)
def test_a_job_is_that_of_the_plain_values(held, plain):
    assert sent(held) == sent(plain)


def test_a_document_that_json_cannot_hold_is_refused():
    with pytest.raises(InvalidJob, match=r"^documents\[0\]: .*not JSON"):
        parse_line(rerank(documents=[{"text": "a", "handle": object()}]))


def test_a_documents_other_fields_keep_their_kombu_types():
    job = through_kombu(rerank(documents=[{"text": "a", "id": ID}]))
    assert parse_line(job).documents == job["kwargs"]["documents"]


@pytest.mark.parametrize(
    ("name", "held", "plain"),
    [
        ("timeout", timedelta(minutes=1), 60),
        ("timeout", np.float32(0.5), 0.5),
        ("expires", timedelta(seconds=5), 5),
        ("expires", np.timedelta64(5 * 10**9, "ns"), 5),
        ("expires", np.int64(5), 5),
        ("expires", np.datetime64("2030-01-01", "ns"), datetime(2030, 1, 1, tzinfo=UTC)),
        ("priority", np.int64(9), 9),
        ("idempotency_key", ID, str(ID)),
        ("idempotency_key", np.str_("key"), "key"),
    ],
)
def test_an_option_is_its_plain_value(name, held, plain):
    found = getattr(Delivery.of({"queue": "q", "timeout": 1, name: held}), name)
    assert (found, isinstance(found, np.generic)) == (plain, False)


@pytest.mark.parametrize("name", ["timeout", "expires"])
@pytest.mark.parametrize("value", ["60", float("nan")])
def test_what_is_no_time_is_named(name, value):
    with pytest.raises(InvalidJob, match=f"^{name}: "):
        Delivery.of({"queue": "q", "timeout": 1, name: value})


NAMES = sorted({name for kind in (*JOBS.values(), Head) for name in kind.model_fields})


@pytest.mark.parametrize(
    "job",
    [
        lambda extra: rerank(**extra),
        lambda extra: classify(tasks={"t": {"labels": ["a"], **extra}}),
        lambda extra: {"task": "tasks.sample_prompts", "kwargs": {"draws": [extra]}},
    ],
)
def test_a_hint_names_only_what_would_be_taken_there(job):
    def complaint(name):
        try:
            return parse_line(job({name: None})) and ""
        except InvalidJob as error:
            return str(error).partition(";")[0]

    hints = [said.partition("did you mean ")[2] for said in map(complaint, NAMES)]
    assert any(hints)
    for hint in filter(None, hints):
        assert "unknown argument" not in complaint(hint.removesuffix("?)"))
