"""Cohere's rerank API. Both versions take the fields of either."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field

from bucketline import Finished
from bucketline.errors import InvalidJob
from bucketline.jobs import Count, Flag, Limits, Prose, Rerank, Text, Whole
from worker.gateway.api import Api, Endpoint, Foreign, chosen


class CohereResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class CohereMeta(TypedDict):
    billed_units: dict[str, int]
    tokens: dict[str, int]
    warnings: NotRequired[list[str]]


class CohereRanking(TypedDict):
    id: str
    results: list[CohereResult]
    meta: CohereMeta


class CohereError(TypedDict):
    message: str


class CohereRerank(Foreign):
    """Documents to put in order of relevance to a query."""

    query: Prose
    # The job checks each, once `rank_fields` has given it a text.
    documents: Annotated[
        list[Any], Field(json_schema_extra={"items": {"type": ["string", "object"]}})
    ]
    model: Text | None = None
    top_n: Count | None = None
    return_documents: Flag | None = None
    rank_fields: list[Text] | None = None
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Count | None = None
    priority: Annotated[Whole, Field(ge=0)] | None = None

    def jobs(self, limits: Limits) -> list[Rerank]:
        limits.require("max_documents", len(self.documents), "documents")
        arguments = {
            "query": self.query,
            "documents": [self._text(n, each) for n, each in enumerate(self.documents)],
            "top_n": self.top_n,
            "model": chosen(self.model),
            "overflow": "truncate" if self.max_chunks_per_doc == 1 else "chunk",
        }
        return [Rerank.parse((), arguments)]

    def urgency(self) -> int:
        return min(self.priority or 0, 9)

    def response(self, ends: Sequence[Finished]) -> CohereRanking:
        [end] = ends
        results, ours = end.json["results"], end.json["meta"]
        for result in results if self.return_documents else ():
            document = self.documents[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        meta: CohereMeta = {
            "billed_units": {"search_units": 0},
            "tokens": {"input_tokens": ours["tokens"]},
        }
        if ours["truncated"]:
            meta["warnings"] = ["some text was too long for the model, and was left unread"]
        return {"id": str(end.id), "results": results, "meta": meta}

    def _text(self, position: int, document: Any) -> Any:
        if isinstance(document, dict):
            fields = self.rank_fields or ["text"]
            values = [document[name] for name in fields if document.get(name) is not None]
            if not values:
                lacks = "none of rank_fields" if self.rank_fields else "no 'text'"
                raise InvalidJob(f"documents[{position}]: has {lacks}")
            document = "\n".join(
                each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
                for each in values
            )
        if isinstance(document, str) and (most := self.max_tokens_per_doc):
            return _first_words(document, most)
        return document


def _first_words(text: str, count: int) -> str:
    """Only a node has the tokenizer. A word is at least one token, so this never cuts too much."""
    words = text.split(maxsplit=min(count, len(text)))
    return text[: -len(words[-1])].rstrip() if len(words) > count else text


API = Api(
    "Cohere",
    [
        Endpoint(f"/{v}/rerank", "Rerank documents", CohereRerank, CohereRanking)
        for v in ("v1", "v2")
    ],
    CohereError,
    lambda status, error: CohereError(message=str(error)),
    {422: 400},
)
