"""Inputs with known fp32 answers, against which a node checks a build before it serves.

Rounding moves a score most where the model is unsure, so the probes are made to leave it unsure:
answers with words missing, behind unrelated text, or to a neighbouring question.
"""

import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bucketline.jobs import Head, Limits
from models.batcher import batches
from models.checkpoint import Checkpoint
from models.encoding.pairs import PairEncoder
from models.encoding.schemas import SchemaEncoder
from models.encoding.texts import TextEncoder
from models.graphs.inputs import Layout
from models.graphs.numpy_ops import NumpyOps
from models.graphs.ops import Array, Graph
from models.rows import Batch, Bucket, Row
from models.runtimes.base import Inspection, Stream

TOLERANCE = 0.02
_UNSURE = 3.0  # logits this near to a decision
_UNLUCKY = 2.5  # standard deviations; the probes are harsher than real text to begin with
_MOST_MULTIPLIES = 4e11  # about ten seconds of NumPy
_MOST_TOKENS = 10_000
_FACTS = (
    (
        "why do leaves change colour",
        "Leaves turn red in autumn when the tree stops making chlorophyll.",
        "nature",
    ),
    (
        "how long should an egg boil",
        "An egg is hard after it has boiled in water for about ten minutes.",
        "cooking",
    ),
    (
        "when is my invoice due",
        "Each invoice must be paid within thirty days of the billing date.",
        "billing",
    ),
    (
        "how do I reset my password",
        "Choose forgot password on the login page to get a reset link.",
        "login",
    ),
    (
        "what causes the tides",
        "The moon's gravity pulls on the ocean and raises two tides a day.",
        "science",
    ),
    (
        "where is my parcel",
        "Your parcel left the depot this morning and should arrive by Friday.",
        "shipping",
    ),
    (
        "who won the cup final",
        "The visiting team won the final with a goal in the last minute.",
        "sport",
    ),
    (
        "can I change my flight",
        "A flight can be changed for a fee until two hours before departure.",
        "travel",
    ),
)


def run_rows(stream: Stream, rows: Sequence[Row], buckets: Sequence[Bucket]) -> list[Array]:
    """Each row's logits."""
    logits: dict[int, Array] = {}
    for batch, entries in batches(rows, buckets):
        answer, ends = stream(batch), np.cumsum([len(entry.row.markers) for entry in entries])
        by_row = np.split(answer, ends[:-1] * (len(answer) // ends[-1]))
        logits.update(zip((entry.index for entry in entries), by_row, strict=True))
    return [logits[index] for index in range(len(rows))]


def reference_stream(graph: Graph, longest: int) -> Stream:
    def run(batch: Batch) -> Array:
        layout = Layout(batch, longest, all_markers=False)
        return layout.read(graph.logits(NumpyOps(), layout.inputs))

    return run


@dataclass(frozen=True)
class Probes:
    rows: list[Row]
    logits: list[Array]

    @classmethod
    def compute(cls, checkpoint: Checkpoint, graph: Graph) -> Self:
        budget = min(_MOST_TOKENS, _MOST_MULTIPLIES / graph.backbone.multiplies_per_token)
        rows: list[Row] = []
        for row in _candidates(checkpoint):
            rows.append(row)
            if (budget := budget - row.length) < 0:
                break
        exact = [Bucket(row.length, 8, row.length, fixed=False) for row in rows]
        return cls(rows, run_rows(reference_stream(graph, checkpoint.length), rows, exact))

    def as_json(self) -> list[Any]:
        return [
            [array("i", row.tokens).tolist(), row.markers, row.second, logits.tolist()]
            for row, logits in zip(self.rows, self.logits, strict=True)
        ]

    @classmethod
    def from_json(cls, content: list[Any]) -> Self:
        rows = [Row(array("i", ids).tobytes(), tuple(at), second) for ids, at, second, _ in content]
        return cls(rows, [np.array(logits, np.float32) for *_, logits in content])

    def for_bucket(self, bucket: Bucket) -> "Probes":
        """The longest probe that fits, and a few of the least sure."""
        fitting = [
            index
            for index, row in enumerate(self.rows)
            if row.length <= bucket.length and len(row.markers) <= bucket.markers
        ]
        longest = sorted(fitting, key=lambda index: self.rows[index].length)[-1:]
        unsure = sorted(fitting, key=lambda index: float(np.abs(self.logits[index]).min()))
        chosen = dict.fromkeys(longest + unsure[: max(2, bucket.length * bucket.lanes // 64)])
        return Probes([self.rows[i] for i in chosen], [self.logits[i] for i in chosen])

    def fault(self, stream: Stream, buckets: Sequence[Bucket]) -> str | None:
        """Judge a build by the score errors seen, and by those that its logit errors foretell."""
        answers = self._answers(stream, buckets)
        return _fault(float(np.max([_seen_error(answers), _likely_error(answers)])))

    def inspect(self, stream: Stream, bucket: Bucket, placement: dict[str, int]) -> Inspection:
        answers = self.for_bucket(bucket)._answers(stream, [bucket])
        error = _seen_error(answers) if answers else None
        return Inspection(error, _fault(error or 0), placement)

    def _answers(self, stream: Stream, buckets: Sequence[Bucket]) -> list[tuple[Array, Array]]:
        """Each probe's logits from the build, and in fp32."""
        return list(zip(run_rows(stream, self.rows, buckets), self.logits, strict=True))


def _fault(error: float) -> str | None:
    if not np.isfinite(error):
        return "gives NaN or infinity"
    return f"moves scores by {error:.3f}, past {TOLERANCE}" if error > TOLERANCE else None


def _seen_error(answers: Sequence[tuple[Array, Array]]) -> float:
    def scores(logits: Array) -> Array:
        return np.concatenate([np.tanh(logits / 2) / 2, NumpyOps().softmax(logits)])

    if not all(np.isfinite(got).all() for got, _ in answers):
        return float("nan")
    return max(
        (float(np.abs(scores(got) - scores(want)).max()) for got, want in answers), default=0
    )


def _likely_error(answers: Sequence[tuple[Array, Array]]) -> float:
    """The score error of an unlucky input that stands right on the fence, where the slope is 1/4.

    The spread of the errors gives a far steadier verdict than the largest of them.
    """
    alone: list[float] = []  # under a sigmoid
    against_best: list[float] = []  # under a softmax
    for got, want in answers:
        moved, best = got - want, int(want.argmax())
        alone += moved[np.abs(want) < _UNSURE].tolist()
        close = (want > want[best] - _UNSURE) & (np.arange(len(want)) != best)
        against_best += (moved[close] - moved[best]).tolist()
    spreads = [
        np.sqrt(np.mean(np.square(each))) for each in (alone, against_best) if len(each) >= 8
    ]
    return float(max(spreads, default=0)) * _UNLUCKY / 4


def _candidates(checkpoint: Checkpoint) -> Iterator[Row]:
    chance, limits = random.Random(0), Limits()
    kind = PairEncoder if checkpoint.family == "reranker" else TextEncoder
    encoder = (kind if checkpoint.labels else SchemaEncoder)(checkpoint.folder, checkpoint.length)
    for number in range(_MOST_TOKENS):
        question, answer, topic = _FACTS[number % len(_FACTS)]
        others = [fact for fact in _FACTS if fact[2] != topic]
        kept = chance.uniform(0.3, 0.8)
        words = [word for word in answer.split() if chance.random() < kept]
        # The second and third probes are long: distances past 128 take another path.
        unrelated = chance.choices(others, k={1: 11, 2: 22}.get(number, chance.randrange(2)))
        text = " ".join([*(fact[1] for fact in unrelated), *words])
        if isinstance(encoder, SchemaEncoder):
            labels = sorted({topic, *(fact[2] for fact in chance.sample(others, 4))})
            yield encoder.encode(text, {"topic": Head(labels=labels)}, "truncate", limits)[0][0]
        elif isinstance(encoder, TextEncoder):
            yield encoder.encode(text, "truncate", limits)[0][0]
        else:
            yield encoder.encode(question, [text], "truncate", limits)[0][0][0]
