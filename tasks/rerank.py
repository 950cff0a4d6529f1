"""`tasks.rerank`: documents in order of a cross-encoder's logit."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from bucketline.jobs import Limits, Rerank
from config.names import MULTILINGUAL
from config.settings import Model, Settings
from models.encoding.pairs import PairEncoder
from tasks.kind import ModelKind, Plan, named_model, sigmoid
from tasks.language import is_english


def model_name(job: Rerank, settings: Settings) -> str:
    """The built-in default reads only English. A model that anyone chose is never replaced."""
    if job.model is None and not settings.chose_reranker and not is_english(job.query, job.texts()):
        return MULTILINGUAL
    return named_model(job, settings)


def open_encoder(folder: Path, length: int, model: Model) -> PairEncoder:
    return PairEncoder(folder, length)


def read_ahead(jobs: Sequence[Rerank], encoder: PairEncoder) -> None:
    encoder.read_ahead([(job.query, job.texts()) for job in jobs])


def plan(job: Rerank, encoder: PairEncoder, limits: Limits) -> Plan:
    documents, truncated = encoder.encode(job.query, job.texts(), job.overflow, limits)
    # Equal rows run once, so equal documents tie exactly, whichever batch they would have met.
    rows = list(dict.fromkeys(chain.from_iterable(documents)))

    def decode(logits: Sequence[Sequence[float]]) -> dict[str, Any]:
        best = list(chain.from_iterable(logits))
        if not len(best) == len(documents) == sum(map(len, documents)):
            of_row = dict(zip(rows, best, strict=True))
            best = [max(map(of_row.__getitem__, windows)) for windows in documents]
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

    return Plan(rows, truncated, decode)


KIND = ModelKind(Rerank, "reranker", open_encoder, plan, model_name, read_ahead)
