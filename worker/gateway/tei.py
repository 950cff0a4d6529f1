"""The `/rerank` and `/predict` of Hugging Face's text-embeddings-inference."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, WithJsonSchema

from bucketline import Finished
from bucketline.errors import BucketlineError, InvalidJob
from bucketline.jobs import Classify, Flag, Limits, Overflow, Prose, Rerank, Text
from worker.gateway.api import Api, Endpoint, Foreign, chosen

_Inputs = str | tuple[str] | Annotated[list[tuple[str]], Field(min_length=1)]
ErrorType = Literal["Validation", "Overloaded", "Backend", "Unhealthy"]
_ERROR_TYPES: dict[int, ErrorType] = {
    424: "Backend",
    429: "Overloaded",
    503: "Unhealthy",
    504: "Overloaded",
}


class TeiRank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class TeiPrediction(TypedDict):
    label: str
    score: float


class TeiError(TypedDict):
    error: str
    error_type: ErrorType


class _Shared(Foreign):
    model: Text | None = None
    raw_scores: Flag = False
    truncate: Flag | None = None
    truncation_direction: Literal["right", "Right", "left", "Left"] = "right"

    def overflow(self) -> Overflow:
        if self.truncate is False:
            return "error"
        if self.truncation_direction.lower() == "left":
            raise InvalidJob("truncation_direction: only right is supported")
        return "truncate" if self.truncate else "chunk"


class TeiRerank(_Shared):
    """Texts to put in order of relevance to a query."""

    query: Prose
    texts: Annotated[list[Prose], Field(fail_fast=True)]
    return_text: Flag = False

    def jobs(self, limits: Limits) -> list[Rerank]:
        arguments = {"query": self.query, "documents": self.texts, "raw_scores": self.raw_scores}
        options = {"model": chosen(self.model), "overflow": self.overflow()}
        return [Rerank.parse((), arguments | options)]

    def response(self, ends: Sequence[Finished]) -> list[TeiRank]:
        ranks = [
            TeiRank(index=each["index"], score=each["relevance_score"])
            for each in ends[0].json["results"]
        ]
        for rank in ranks if self.return_text else ():
            rank["text"] = self.texts[rank["index"]]
        return ranks


class TeiPredict(_Shared):
    """A text, or a batch of texts each in a list of its own, for a fixed-label classifier."""

    inputs: Annotated[Any, WithJsonSchema(TypeAdapter(_Inputs).json_schema())]

    def jobs(self, limits: Limits) -> list[Classify]:
        if self.raw_scores:
            raise InvalidJob("raw_scores: a classifier's logits are not available")
        batch = self.inputs if self._is_batch() else [self.inputs]
        limits.require("max_documents", len(batch), "texts in inputs")
        options = {"model": chosen(self.model), "overflow": self.overflow()}
        return [Classify.parse([_text(each)], options) for each in batch]

    def response(self, ends: Sequence[Finished]) -> list[TeiPrediction] | list[list[TeiPrediction]]:
        batch = [_predictions(end) for end in ends]
        return batch if self._is_batch() else batch[0]

    def _is_batch(self) -> bool:
        match self.inputs:
            case [list(), *_]:
                return True
        return False


def _text(entry: object) -> str:
    match entry:
        case str(text) | [str(text)]:
            return text
        case [str(), str()]:
            raise InvalidJob(
                "inputs: two strings are a pair, which a classifier does not take. "
                'A batch is [["a"], ["b"]], and /rerank scores pairs.'
            )
    raise InvalidJob('inputs: must be a string, or a batch such as [["a"], ["b"]]')


def _predictions(end: Finished) -> list[TeiPrediction]:
    [scores] = end.json["scores"].values()
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    return [{"label": label, "score": scores[label]} for label in best_first]


def _error(status: int, error: BucketlineError) -> TeiError:
    return {"error": str(error), "error_type": _ERROR_TYPES.get(status, "Validation")}


_Predictions = list[TeiPrediction] | list[list[TeiPrediction]]
API = Api(
    "text-embeddings-inference",
    [
        endpoint
        # There a server has one model, so its clients can choose only by their base URL.
        for base in ("", "/models/{model:path}")
        for endpoint in (
            Endpoint(f"{base}/rerank", "Rerank texts", TeiRerank, list[TeiRank]),
            Endpoint(f"{base}/predict", "Score a classifier's labels", TeiPredict, _Predictions),
        )
    ],
    TeiError,
    _error,
    {500: 424},
)
