"""`tasks.classify`: GLiNER2's `classify_text`, with every label's score."""

import math
from collections.abc import Sequence
from typing import Any

from bucketline.jobs import Classify, Head, Limits
from models.encoding.schemas import SchemaEncoder
from tasks.kind import ModelKind, Plan, sigmoid


def plan(job: Classify, encoder: SchemaEncoder, limits: Limits) -> Plan:
    rows, truncated = encoder.encode(job.text, job.tasks, job.overflow, limits)

    def decode(windows: Sequence[Sequence[float]]) -> dict[str, Any]:
        logits = windows[0] if len(windows) == 1 else list(map(max, *windows))
        results, scores, start = {}, {}, 0
        for name, head in job.tasks.items():
            end = start + len(head.labels)
            scores[name] = dict(zip(head.labels, _activate(head, logits[start:end]), strict=True))
            results[name] = _decide(head, scores[name], logits[start:end])
            start = end
        return {"results": results, "scores": scores}

    return Plan(rows, truncated, decode)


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


KIND = ModelKind(Classify, "classifier", SchemaEncoder, plan)
