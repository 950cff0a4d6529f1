"""A peer: Celery on the reference libraries. It runs on an older Celery, and imports none of ours.

PEER names its engine: `plain` answers one job a call in fp32; `fp32`, `bf16` and `openvino`
gather jobs with celery-batches.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from celery import Celery
from celery_batches import Batches

PEER, THREADS, GATHER = os.environ["PEER"], int(os.environ["THREADS"]), int(os.environ["GATHER"])
app = Celery(broker=os.environ["BUCKETLINE_REDIS_URL"], backend=os.environ["BUCKETLINE_REDIS_URL"])
app.conf.task_acks_late = True
app.conf.worker_prefetch_multiplier = 4 if PEER == "plain" else 2 * GATHER
type Calls = list[dict[str, Any]]


def through_openvino(model: Any, example: dict[str, Any]) -> Any:
    import openvino

    converted = openvino.convert_model(model.eval(), example_input=example)
    options = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    return openvino.compile_model(converted, "CPU", options)


@cache
def model(family: str) -> Any:
    import torch

    torch.set_num_threads(THREADS)
    if family == "reranker":
        from sentence_transformers import CrossEncoder

        # Named, because a checkpoint saved in fp16 would run in it, very slowly.
        dtype = {"dtype": "bfloat16" if PEER == "bf16" else "float32"}
        loaded = CrossEncoder(os.environ["BUCKETLINE_RERANKER"], device="cpu", model_kwargs=dtype)
        if PEER == "openvino":
            example = dict(loaded.tokenizer([("a", "b c")] * 2, return_tensors="pt"))
            loaded.compiled = through_openvino(loaded.model, example)
    else:
        from gliner2 import AutoExtractor

        loaded = AutoExtractor.from_pretrained(os.environ["BUCKETLINE_CLASSIFIER"]).eval()
        if PEER == "openvino":
            ones = torch.ones(2, 24, dtype=torch.long)
            example = {"input_ids": ones, "attention_mask": ones.clone()}
            compiled = through_openvino(loaded.encoder, example)
            loaded.encoder.forward = lambda input_ids, attention_mask, **_: SimpleNamespace(
                last_hidden_state=torch.from_numpy(compiled([input_ids, attention_mask])[0])
            )
    return loaded


def rerank(calls: Calls) -> list[Any]:
    import torch

    pairs = [(call["query"], text) for call in calls for text in call["documents"]]
    loaded, logits = model("reranker"), {}
    if PEER == "openvino":  # sentence-transformers' own loop would cost more than the model
        order = sorted(range(len(pairs)), key=lambda at: len(pairs[at][0]) + len(pairs[at][1]))
        for part in (order[start : start + 16] for start in range(0, len(order), 16)):
            texts = [pairs[at] for at in part]
            encoded = loaded.tokenizer(texts, padding=True, truncation=True, return_tensors="np")
            logits |= zip(part, loaded.compiled(dict(encoded))[0][:, 0].tolist(), strict=True)
    else:
        raw = loaded.predict(pairs, show_progress_bar=False, activation_fn=torch.nn.Identity())
        logits = dict(enumerate(raw.tolist()))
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
