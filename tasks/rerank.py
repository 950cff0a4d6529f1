"""`tasks.rerank`: documents in order of a cross-encoder's logit."""

from collections.abc import Sequence
from typing import Any

from bucketline.jobs import Limits, Rerank
from models.encoding.pairs import PairEncoder
from models.rows import Row
from tasks.kind import ModelKind, Plan, sigmoid


def plan(job: Rerank, encoder: PairEncoder, limits: Limits) -> Plan:
    documents, truncated = encoder.encode(job.query, job.texts(), job.overflow, limits)
    # Equal rows run once, so equal documents tie exactly, whichever batch they would have met.
    rows: dict[Row, int] = {}
    places = [[rows.setdefault(row, len(rows)) for row in windows] for windows in documents]

    def decode(logits: Sequence[Sequence[float]]) -> dict[str, Any]:
        best = [max(map(logits.__getitem__, windows))[0] for windows in places]  # type: ignore[type-var]
        order = sorted(range(len(best)), key=best.__getitem__, reverse=True)[: job.top_n]
        scores = best if job.raw_scores else list(map(sigmoid, best))
        results: list[dict[str, Any]] = [
            {"index": index, "relevance_score": scores[index]} for index in order
        ]
        if job.return_documents:
            for result in results:
                document = job.documents[result["index"]]
                result["document"] = {"text": document} if isinstance(document, str) else document
        return {"results": results}

    return Plan(list(rows), truncated, decode)


KIND = ModelKind(Rerank, "reranker", PairEncoder, plan)
