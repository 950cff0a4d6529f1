"""`tasks.classify`: GLiNER2's `classify_text` or a fixed-label model, with every label's score."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from bucketline.errors import InvalidJob, ModelUnavailable
from bucketline.jobs import Classify, Head, Limits
from config.settings import Model
from models.encoding.schemas import Order, SchemaEncoder
from models.encoding.texts import TextEncoder
from models.saved import Saved
from tasks.kind import ModelKind, Plan, sigmoid

FIXED_HEAD = "label"
type Encoder = SchemaEncoder | TextEncoder


def open_encoder(folder: Path, length: int, model: Model) -> Encoder:
    if not Saved.read(folder, "classifier").labels:
        return SchemaEncoder(folder, length, model.word_splitter or "whitespace")
    if model.word_splitter:
        raise ModelUnavailable("word_splitter is set, but only a GLiNER2 model has one")
    return TextEncoder(folder, length)


def plan(job: Classify, encoder: Encoder, limits: Limits) -> Plan:
    if isinstance(encoder, SchemaEncoder):
        if job.tasks is None:
            raise InvalidJob("tasks: required, since this classifier has no labels of its own")
        heads, is_regression = job.tasks, False
        rows, truncated, order = encoder.encode(job.text, heads, job.overflow, limits)
    else:
        if job.tasks is not None:
            raise InvalidJob("tasks: this classifier has fixed labels, so leave tasks out")
        heads = {FIXED_HEAD: _fixed_head(encoder.saved)}
        is_regression = encoder.saved.problem_type == "regression"
        rows, truncated = encoder.encode(job.text, job.overflow, limits)
        order = [(FIXED_HEAD, encoder.saved.labels)]

    def decode(by_row: Sequence[Sequence[float]]) -> dict[str, Any]:
        logits, results, scores = _largest(by_row, order), {}, {}
        for name, head in heads.items():
            own = (
                logits[name]
                if len(order) == len(heads)
                else _undealt(logits[name], name, head, order)
            )
            activated = own if is_regression else _activate(head, own)
            scores[name] = dict(zip(head.labels, activated, strict=True))
            results[name] = _decide(head, scores[name], own)
        return {"results": results, "scores": scores}

    return Plan(rows, truncated, decode)


def _fixed_head(saved: Saved) -> Head:
    """Scored as by transformers' pipeline."""
    return Head.model_construct(
        labels=list(saved.labels),
        multi_label=saved.problem_type == "multi_label_classification",
        class_act="sigmoid" if len(saved.labels) == 1 else "auto",
    )


def _largest(by_row: Sequence[Sequence[float]], order: Order) -> dict[str, list[float]]:
    """By head, its labels' largest logits. The rows give all labels for each piece of text."""
    logits = by_row[0]
    if len(by_row) > 1:
        logits, count = list(chain.from_iterable(by_row)), sum([len(labels) for _, labels in order])
        if len(logits) > count:
            logits = [max(logits[at::count]) for at in range(count)]
    found: dict[str, list[float]] = {}
    end = 0
    for name, labels in order:
        found.setdefault(name, []).extend(logits[end : (end := end + len(labels))])
    return found


def _undealt(logits: list[float], name: str, head: Head, order: Order) -> list[float]:
    """In the order of the head's own labels, if those were dealt over several rows."""
    dealt = chain.from_iterable(labels for other, labels in order if other == name)
    return list(map(dict(zip(dealt, logits, strict=True)).__getitem__, head.labels))


def _activate(head: Head, logits: Sequence[float]) -> list[float]:
    if head.class_act == "sigmoid" or (head.class_act == "auto" and head.multi_label):
        return list(map(sigmoid, logits))
    top = max(logits)
    raised = [math.exp(logit - top) for logit in logits]
    total = sum(raised)
    return [value / total for value in raised]


def _decide(head: Head, scores: dict[str, float], logits: Sequence[float]) -> Any:
    best = list(scores)[logits.index(max(logits))]
    if not head.multi_label:
        return {"label": best, "confidence": scores[best]}
    chosen = [label for label, score in scores.items() if score >= head.cls_threshold] or [best]
    if head.top_k is not None:
        chosen = sorted(chosen, key=scores.__getitem__, reverse=True)[: head.top_k]
    return [{"label": label, "confidence": scores[label]} for label in chosen]


KIND = ModelKind(Classify, "classifier", open_encoder, plan)
