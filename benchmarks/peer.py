"""A peer: Celery on the reference libraries. It runs on an older Celery, and imports none of ours.

PEER names its engine: `plain` answers one job a call in fp32; `fp32`, `bf16` and `openvino`
gather jobs with celery-batches.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from celery import Celery
from celery_batches import Batches

PEER, THREADS, GATHER = os.environ["PEER"], int(os.environ["THREADS"]), int(os.environ["GATHER"])
app = Celery(broker=os.environ["BUCKETLINE_REDIS_URL"], backend=os.environ["BUCKETLINE_REDIS_URL"])
app.conf.task_acks_late = True
app.conf.worker_prefetch_multiplier = 4 if PEER == "plain" else 2 * GATHER
Calls = list[dict[str, Any]]


def accelerate(encoder: Any, names: list[str]) -> None:
    """Swap a transformer's forward pass for the same model converted by OpenVINO."""
    import openvino
    import torch
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as Output

    example = {name: torch.ones(2, 24, dtype=torch.long) for name in names}
    converted = openvino.convert_model(encoder.eval(), example_input=example)
    options = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    compiled = openvino.compile_model(converted, "CPU", options)

    def forward(input_ids: Any, **inputs: Any) -> Any:
        fed = {name: (inputs | {"input_ids": input_ids})[name] for name in names}
        return Output(*map(torch.from_numpy, compiled(fed).to_tuple()))

    encoder.forward = forward


@cache
def model(family: str) -> Any:
    import torch

    torch.set_num_threads(THREADS)
    if family == "reranker":
        from sentence_transformers import CrossEncoder

        loaded = CrossEncoder(os.environ["BUCKETLINE_RERANKER"], device="cpu")
        encoder, more = loaded.model.bert, ["token_type_ids"]
        if PEER == "bf16":
            loaded.model.bfloat16()
    else:
        from gliner2 import AutoExtractor

        loaded = AutoExtractor.from_pretrained(os.environ["BUCKETLINE_CLASSIFIER"]).eval()
        encoder, more = loaded.encoder, []
    if PEER == "openvino":
        accelerate(encoder, ["input_ids", "attention_mask", *more])
    return loaded


def rerank(calls: Calls) -> list[Any]:
    import torch

    pairs = [(call["query"], text) for call in calls for text in call["documents"]]
    loaded, logits = model("reranker"), {}
    if PEER == "openvino":  # sentence-transformers' own loop would cost more than the model
        order = sorted(range(len(pairs)), key=lambda at: len(pairs[at][0]) + len(pairs[at][1]))
        for part in (order[start : start + 16] for start in range(0, len(order), 16)):
            encoded = loaded.tokenizer([pairs[at] for at in part], padding=True, truncation=True)
            with torch.inference_mode():
                pooled = loaded.model.bert(
                    **{key: torch.tensor(ids) for key, ids in encoded.items()}
                )[1]
                logits |= zip(part, loaded.model.classifier(pooled)[:, 0].tolist(), strict=True)
    else:
        logits = dict(enumerate(loaded.predict(pairs, show_progress_bar=False).tolist()))
    answers, start = [], 0
    for call in calls:
        rows = [
            {"index": n, "relevance_score": logits[start + n]}
            for n in range(len(call["documents"]))
        ]
        answers.append({"results": sorted(rows, key=lambda row: -row["relevance_score"])})
        start += len(rows)
    return answers


def classify(calls: Calls) -> list[Any]:
    import torch

    loaded = model("classifier")
    by_size = sorted(calls, key=lambda call: len(str(call)))
    schemas = [loaded._classification_schema(call["tasks"]) for call in by_size]
    with torch.autocast("cpu", enabled=PEER == "bf16"):
        results = loaded.batch_extract(
            [call["text"] for call in by_size], schemas, batch_size=4, include_confidence=True
        )
    answers = {id(call): result for call, result in zip(by_size, results, strict=True)}
    return [{"results": answers[id(call)]} for call in calls]


@cache
def prompts() -> dict[tuple[str, str], tuple[str, Any]]:
    bank = json.loads(Path(os.environ["BUCKETLINE_PROMPT_BANK"]).read_bytes())["prompts"]
    return {(row["task"], row["canonical"]): (name, row) for name, row in bank.items()}


def draw(
    task: str,
    canonical: str,
    episode_uid: Any,
    frame_index: Any,
    epoch: int = 0,
    draw_index: int = 0,
    split: str = "train",
    seed: int = 0,
) -> Any:
    name, row = prompts()[task, canonical]
    key = ["v16-language-v1", seed, epoch, str(episode_uid), int(frame_index), draw_index, split]
    digits = hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).hexdigest()
    text, variant = canonical, "canonical"
    if split == "unseen" or (split == "train" and int(digits[:16], 16) / 2**64 >= 0.2):
        entry = int(digits[16:32], 16) % len(row[split])
        text, variant = row[split][entry], f"{split}:{entry}"
    named = {
        "prompt_id": name,
        "prompt_variant": variant,
        "language_seed": seed,
        "language_epoch": epoch,
    }
    return {"prompt": text, "task": text} | named


def serve(name: str, answer: Any) -> None:
    def single(**call: Any) -> Any:
        return answer([call])[0]

    if PEER == "plain":
        app.task(single, name=name)
        return

    @app.task(name=name, base=Batches, flush_every=GATHER, flush_interval=0.05)
    def gathered(requests: Any) -> None:
        results = answer([request.kwargs for request in requests])
        for request, result in zip(requests, results, strict=True):
            app.backend.mark_as_done(request.id, result, request=request)


serve("tasks.rerank", rerank)
serve("tasks.classify", classify)
serve("tasks.sample_prompt", lambda calls: [draw(**call) for call in calls])
