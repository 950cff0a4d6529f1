"""Generated jobs, shaped like real traffic, and the models they run on."""

import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.rig import Job
from config.names import MMARCO
from examples.toy.tickets import HEADS, ticket
from models.cache import build_once
from models.checkpoint import Checkpoint
from models.probe_texts import TRANSLATIONS
from models.sources import TOY_BANK, TOY_CLASSIFIER

CACHE = user_cache_path("bucketline") / "benchmarks"
TINYBERT = "cross-encoder/ms-marco-TinyBERT-L2-v2"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
MXBAI = "mixedbread-ai/mxbai-rerank-xsmall-v1"


@cache
def _english() -> tuple[list[str], list[float]]:
    """BERT's whole words, which stand roughly by frequency, with Zipf's weights."""
    spec = json.loads((Checkpoint.open(TINYBERT).folder / "tokenizer.json").read_bytes())
    words = [word for word in list(spec["model"]["vocab"])[1996:] if word.isalpha()]
    return words, list(itertools.accumulate(1 / (rank + 3) for rank in range(len(words))))


def prose(chance: random.Random, typical_words: int) -> str:
    """With the capitals, commas and never-seen words that a cache of words must cope with."""
    vocabulary, weights = _english()
    count = max(3, round(typical_words * chance.lognormvariate(0, 0.35)))
    words = chance.choices(vocabulary, cum_weights=weights, k=count)
    for at, roll in enumerate(chance.random() for _ in words):
        if roll < 0.03:
            words[at] += chance.choice(vocabulary)
        elif roll < 0.13:
            words[at] = words[at].title()
        elif roll < 0.23:
            words[at] += chance.choice(",,.")
    return " ".join(words)


def rerank(chance: random.Random, documents: int, words: int, overflow: str = "truncate") -> Job:
    texts = [prose(chance, words) for _ in range(documents)]
    query = " ".join(chance.choice(texts).split()[:8])
    kwargs = {"query": query, "documents": texts, "overflow": overflow, "raw_scores": True}
    return {"task": "tasks.rerank", "kwargs": kwargs}


def rerank_in_any_language(chance: random.Random) -> Job:
    """Five paragraphs of one language's words, in no order."""
    facts = TRANSLATIONS[chance.choice(list(TRANSLATIONS))]
    words = " ".join(fact.answer for fact in facts).split()
    texts = [" ".join(chance.choices(words, k=chance.randint(60, 180))) for _ in range(5)]
    kwargs = {"query": chance.choice(facts).question, "documents": texts, "raw_scores": True}
    return {"task": "tasks.rerank", "kwargs": kwargs | {"overflow": "truncate"}}


def classify(chance: random.Random, most_tickets: int = 1) -> Job:
    text = " ".join(ticket(chance)[0] for _ in range(chance.randint(1, most_tickets)))
    heads = chance.sample(list(HEADS), chance.randint(1, 3))
    tasks = {head: chance.sample(list(HEADS[head]), len(HEADS[head])) for head in heads}
    return {"task": "tasks.classify", "kwargs": {"text": text, "tasks": tasks}}


def draw(chance: random.Random) -> Job:
    frame = {"episode_uid": f"ep-{chance.randrange(10**6)}", "frame_index": chance.randrange(500)}
    return {
        "task": "tasks.sample_prompt",
        "kwargs": {"task": "fold_towel", "canonical": "Fold the towel."} | frame,
    }


def decide_shape() -> Path:
    """A checkpoint of GLiNER2.5-Decide's size with random weights and the toy's tokenizer."""

    def write(folder: Path) -> None:
        import torch
        from gliner2 import GLiNER2

        torch.manual_seed(0)
        toy = GLiNER2.from_pretrained(str(TOY_CLASSIFIER))
        config, tokenizer = toy.encoder.config, toy.processor.tokenizer
        config.hidden_size, config.intermediate_size = 1024, 4096
        config.num_hidden_layers, config.num_attention_heads = 24, 16
        model = GLiNER2(toy.config, encoder_config=config, tokenizer=tokenizer)
        model.save_pretrained(str(folder))
        # The tokenizer grows too, or gliner2 would cut the embeddings back to its size on loading.
        spec = json.loads((folder / "tokenizer.json").read_bytes())
        pieces, added = spec["model"]["vocab"], spec["added_tokens"]
        known = len(pieces)
        extra = 128_011 - len(tokenizer)
        pieces += [[f"<unused{number}>", -15.0] for number in range(extra)]
        for token in added:
            token["id"] += extra if token["id"] >= known else 0
        model.encoder.resize_token_embeddings(128_011, mean_resizing=False)
        model.save_pretrained(str(folder))
        (folder / "tokenizer.json").write_text(json.dumps(spec))

    return build_once(CACHE / "decide-shape", write)


@dataclass(frozen=True)
class Workload:
    settings: Callable[[], dict[str, object]]
    job: Callable[[random.Random], Job]
    count: int


WORKLOADS = {
    "rerank-short": Workload(lambda: {"reranker": TINYBERT}, lambda c: rerank(c, 12, 25), 1500),
    "rerank-long": Workload(lambda: {"reranker": MINILM}, lambda c: rerank(c, 8, 115), 150),
    "rerank-multi": Workload(lambda: {"reranker": MMARCO}, rerank_in_any_language, 120),
    "rerank-deberta": Workload(lambda: {"reranker": MXBAI}, lambda c: rerank(c, 12, 25), 240),
    # Random weights say nothing of rounding, so this is held to the peers' 16 bits.
    "classify-large": Workload(
        lambda: {"classifier": decide_shape(), "precision": "half"}, lambda c: classify(c, 4), 100
    ),
    "classify-tiny": Workload(lambda: {"classifier": TOY_CLASSIFIER}, classify, 4000),
    "sample": Workload(lambda: {"prompt_bank": TOY_BANK}, draw, 16_000),
}
