"""Checking the published packages, for which there is no fp32 answer to compare with.

A package must answer obvious questions, give a label the same logit in any slot, and agree with
the packages of other lengths.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bucketline.jobs import Head, Limits
from models.cache import remember
from models.encoding.schemas import SchemaEncoder
from models.graphs.ops import Array
from models.probes import TOLERANCE, run_rows, score_error
from models.rows import Batch, Bucket, Row
from models.runtimes.base import Stream, Verdict

_TOPICS = ["billing", "login", "shipping"]
_OBVIOUS = (
    ("I was charged twice on my invoice this month.", "billing"),
    ("I forgot my password and cannot log in.", "login"),
    ("My package has not been delivered yet.", "shipping"),
    ("The payment on my bill is wrong.", "billing"),
    ("I cannot sign in to my account.", "login"),
    ("The courier lost my parcel.", "shipping"),
)
_OTHER_HEADS = {"mood": Head(labels=["calm", "angry"]), "urgency": Head(labels=["low", "high"])}
_APART = 2 * TOLERANCE  # two packages may each be off by the tolerance


class _Question(NamedTuple):
    kind: str
    row: Row  # whose last markers are those of the topics
    topic: str


class Obvious:
    def __init__(self, folder: Path, lengths: Sequence[int], agreed: Path) -> None:
        """`agreed` keeps the answers of the first package to pass, which takes every row."""
        self._questions, self._agreed = list(_questions(folder, lengths)), agreed

    def examine(self, stream: Stream, bucket: Bucket, slots: int) -> Verdict:
        asked = {
            index: question
            for index, question in enumerate(self._questions)
            if question.row.length <= bucket.length and len(question.row.markers) <= bucket.markers
        }
        logits = run_rows(stream, [question.row for question in asked.values()], [bucket])
        # Every slot, and a few labels that spill into another call.
        row, rounds = self._questions[0].row, slots // len(_TOPICS) + 2
        spilled = stream(Batch(bucket, [[row._replace(markers=row.markers * rounds)]]))
        if not all(np.isfinite(each).all() for each in (*logits, spilled)):
            return Verdict("gives NaN or infinity")
        if fault := _wrong_answers(list(asked.values()), logits):
            return Verdict(fault)
        if score_error([(each, logits[0]) for each in np.split(spilled, rounds)]) > _APART:
            return Verdict("gives a label other scores in another slot")
        agreed = remember(self._agreed, lambda: [each.tolist() for each in logits])
        wanted = (np.array(agreed[index], np.float32) for index in asked)
        error = score_error(list(zip(logits, wanted, strict=True)))
        fault = f"differs from the longest package by {error:.3f}" if error > _APART else None
        return Verdict(fault, error=error)


def _wrong_answers(questions: Sequence[_Question], logits: Sequence[Array]) -> str | None:
    """It may miss one question of each kind."""
    wrong = [
        question.kind
        for question, each in zip(questions, logits, strict=True)
        if _TOPICS[each[-len(_TOPICS) :].argmax()] != question.topic
    ]
    for kind in wrong:
        if wrong.count(kind) > 1:
            return f"gets {wrong.count(kind)} of {len(_OBVIOUS)} obvious questions wrong, {kind}"
    return None


def _questions(folder: Path, lengths: Sequence[int]) -> Iterator[_Question]:
    topic, longest = {"topic": Head(labels=_TOPICS)}, SchemaEncoder(folder, max(lengths))
    kinds = {
        "in short rows": (longest, topic, 1),
        "among other heads": (longest, _OTHER_HEADS | topic, 1),
    }
    for length in sorted(set(lengths)):  # a sentence said over and over fills the row
        kinds[f"in rows of {length}"] = SchemaEncoder(folder, length), topic, length // 4
    for kind, (encoder, heads, times) in kinds.items():
        for text, answer in _OBVIOUS:
            [row], *_ = encoder.encode(" ".join([text] * times), heads, "truncate", Limits())
            yield _Question(kind, row, answer)
