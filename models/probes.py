"""Inputs with known fp32 answers, against which a node checks a build before it serves.

Rounding moves a score most where the model is unsure, so the probes are made to leave it unsure:
answers with words missing, behind unrelated text, or to a neighbouring question.
"""

import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from bucketline.jobs import Head, Limits
from models import progress
from models.batcher import batches
from models.checkpoint import Checkpoint
from models.encoding.pairs import PairEncoder
from models.encoding.schemas import SchemaEncoder
from models.encoding.texts import TextEncoder
from models.graphs.inputs import Layout
from models.graphs.numpy_ops import NumpyOps
from models.graphs.ops import Array, Graph
from models.probe_texts import ENGLISH, TRANSLATIONS, UNSPACED, Fact
from models.rows import Batch, Bucket, Row
from models.runtimes.base import Stream, Verdict

type RowOf = Callable[[str, str, list[str]], Row]  # from a question, a text and topics to pick from
TOLERANCE = 0.02
LOGIT_TOLERANCE = 0.25
# Among thousands of real rows, the worst logit is off by about this many times the probes' typical
# error, times the root of the model's layers.
_RAREST, _MOST_LAYERS = 3.2, 12
# On real jobs, the top answer changes about half as often as the logits' error is of their spread.
_MOST_NOISE = 0.01
_FP32_NOISE = 1e-4  # which no candidate improves on
_UNSURE = 3.0  # logits this near to a decision
_UNLUCKY = 2.5  # standard deviations; the probes are harsher than real text to begin with
_MOST_MULTIPLIES = 4e11  # about ten seconds of NumPy
_FEWEST_FOR_SPREAD = 8
_MOST_TOKENS = 10_000
_MOST_SPLIT = 1.6  # times the tokens of the same text in English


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
    spread: float  # of all the model's probes' logits, even if these are only some

    @classmethod
    def of(cls, rows: list[Row], logits: list[Array]) -> Self:
        return cls(rows, logits, float(np.concatenate(logits).std()))

    @classmethod
    def compute(cls, checkpoint: Checkpoint, graph: Graph, most: int | None = None) -> Self:
        progress.tell("working out the probes' answers in fp32")
        budget = min(_MOST_TOKENS, _MOST_MULTIPLIES / graph.backbone.multiplies_per_token)
        rows: list[Row] = []
        for row in islice(_rows(checkpoint), most):
            rows.append(row)
            if (budget := budget - row.length) < 0:
                break
        exact = [Bucket(row.length, 8, row.length, fixed=False) for row in rows]
        return cls.of(rows, run_rows(reference_stream(graph, checkpoint.length), rows, exact))

    def as_json(self) -> list[Any]:
        return [
            [array("i", row.tokens).tolist(), row.markers, row.second, logits.tolist()]
            for row, logits in zip(self.rows, self.logits, strict=True)
        ]

    @classmethod
    def from_json(cls, content: list[Any]) -> Self:
        rows = [Row(array("i", ids).tobytes(), tuple(at), second) for ids, at, second, _ in content]
        return cls.of(rows, [np.array(logits, np.float32) for *_, logits in content])

    def for_bucket(self, bucket: Bucket) -> Probes:
        """The longest probe that fits, and a few of the least sure."""
        fitting = [
            index
            for index, row in enumerate(self.rows)
            if row.length <= bucket.length and len(row.markers) <= bucket.markers
        ]
        longest = sorted(fitting, key=lambda index: self.rows[index].length)[-1:]
        unsure = sorted(fitting, key=lambda index: float(np.abs(self.logits[index]).min()))
        chosen = dict.fromkeys(longest + unsure[: max(_FEWEST_FOR_SPREAD, bucket.slots // 64)])
        return Probes([self.rows[i] for i in chosen], [self.logits[i] for i in chosen], self.spread)

    def examine(
        self, stream: Stream, buckets: Sequence[Bucket], layers: int = _MOST_LAYERS
    ) -> Verdict:
        """Judge a build by the errors seen, and by those that their spread foretells."""
        answers = list(zip(run_rows(stream, self.rows, buckets), self.logits, strict=True))
        if not all(np.isfinite(got).all() for got, _ in answers):
            return Verdict(fault="gives NaN or infinity")
        seen = score_error(answers)
        score = max(seen, _likely_error(answers))
        moved = np.concatenate([np.zeros(1), *(got - want for got, want in answers)])
        logit = max(
            np.abs(moved).max(), _RAREST * np.sqrt(min(layers, _MOST_LAYERS) * np.mean(moved**2))
        )
        stray = None
        if score > TOLERANCE:
            stray = f"moves scores by {score:.3f}, past {TOLERANCE}"
        elif logit > LOGIT_TOLERANCE:
            stray = f"moves logits by {logit:.2f}, past {LOGIT_TOLERANCE}"
        elif moved.std() > max(_MOST_NOISE * self.spread, _FP32_NOISE):
            stray = f"changes top answers: logits {self.spread:.2g} apart move by {moved.std():.2g}"
        return Verdict(stray=stray, error=seen)


def score_error(answers: Sequence[tuple[Array, Array]]) -> float:
    def scores(logits: Array) -> Array:
        return np.concatenate([np.tanh(logits / 2) / 2, NumpyOps().softmax(logits)])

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
        np.sqrt(np.mean(np.square(each)))
        for each in (alone, against_best)
        if len(each) >= _FEWEST_FOR_SPREAD
    ]
    return float(max(spreads, default=0)) * _UNLUCKY / 4


def _rows(checkpoint: Checkpoint) -> Iterator[Row]:
    """Every other one is in a further language that the model reads, if there is any."""
    chance, row_of = random.Random(0), _encoder(checkpoint)
    languages = languages_read(row_of)
    for number in range(_MOST_TOKENS):
        language = chance.choice(languages) if languages and number % 2 else None
        facts = TRANSLATIONS[language] if language else ENGLISH
        question, answer, topic = chance.choice(facts)
        # One in four is whole, or beside the point: sure rows have errors too.
        kept = chance.choice((0, 1)) if number % 8 > 5 else chance.uniform(0.3, 0.8)
        words = [word for word in answer.split() if chance.random() < kept]
        # The second and third probes are long: distances past 128 take another path.
        count = {1: 11, 2: 22}.get(number, chance.randrange(2) if words else 1)
        unrelated = chance.choices([fact.answer for fact in facts if fact.topic != topic], k=count)
        text = " ".join([*unrelated, *words]).replace(" ", "" if language in UNSPACED else " ")
        others = chance.sample([fact.topic for fact in ENGLISH if fact.topic != topic], 4)
        yield row_of(question, text, sorted([topic, *others]))


def _encoder(checkpoint: Checkpoint) -> RowOf:
    kind = PairEncoder if checkpoint.family == "reranker" else TextEncoder
    encoder = (kind if checkpoint.labels else SchemaEncoder)(checkpoint.folder, checkpoint.length)

    def row_of(question: str, text: str, topics: list[str]) -> Row:
        if isinstance(encoder, SchemaEncoder):
            return encoder.encode(text, {"topic": Head(labels=topics)}, "truncate", Limits())[0][0]
        if isinstance(encoder, TextEncoder):
            return encoder.encode(text, "truncate", Limits())[0][0]
        return encoder.encode(question, [text], "truncate", Limits())[0][0][0]

    return row_of


def languages_read(row_of: RowOf) -> list[str]:
    """Those that the tokenizer neither splits into letters nor takes for one unknown token."""

    def tokens(facts: Sequence[Fact]) -> list[int]:
        template = set(array("i", row_of("a", ".", ["a"]).tokens))
        rows = (row_of("a", fact.answer, ["a"]) for fact in facts)
        return [token for row in rows for token in array("i", row.tokens) if token not in template]

    most = _MOST_SPLIT * len(tokens(ENGLISH[:3]))
    found = {language: tokens(facts) for language, facts in TRANSLATIONS.items()}
    return [name for name, ids in found.items() if len(ids) < min(most, 1.5 * len(set(ids)))]
