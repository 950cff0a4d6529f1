"""Jobs for tests, and the sampler's rule written out afresh."""

import hashlib
import json
import random

from models.sources import TOY_BANK

TINYBERT = "cross-encoder/ms-marco-TinyBERT-L2-v2"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
MMARCO = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
MXBAI = "mixedbread-ai/mxbai-rerank-xsmall-v1"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How long does a refund take?"
ANSWER = "A refund takes five working days to reach your card."
OTHERS = ["Our office is closed on public holidays.", "The blue kettle holds two litres."]
TOPICS = {"topic": ["billing", "login", "shipping"]}
_TEXT = "order parcel garden river, blue window (music) 42 winter e-mail stone paper engine."


def filler(words, seed=0):
    return " ".join(random.Random(seed).choices(_TEXT.split(), k=words))


def rerank(query=QUERY, documents=(OTHERS[0], ANSWER, OTHERS[1]), **rest):
    documents = list(documents) if isinstance(documents, tuple) else documents
    return {"task": "tasks.rerank", "kwargs": {"query": query, "documents": documents, **rest}}


def classify(text="I forgot my password", tasks=TOPICS, **rest):
    return {"task": "tasks.classify", "kwargs": {"text": text, "tasks": tasks, **rest}}


def draw(frame_index=0, **rest):
    kwargs = {"task": "fold_towel", "canonical": "Fold the towel.", "episode_uid": "ep-1"}
    return {"task": "tasks.sample_prompt", "kwargs": kwargs | {"frame_index": frame_index} | rest}


def expected_draw(kwargs):
    arguments = {"epoch": 0, "draw_index": 0, "split": "train", "seed": 0} | kwargs
    seed, epoch, frame, index = (
        int(arguments[name]) for name in ("seed", "epoch", "frame_index", "draw_index")
    )
    split, prompt_id = arguments["split"], arguments["task"] + "/0"
    row = json.loads(TOY_BANK.read_bytes())["prompts"][prompt_id]
    key = ["v16-language-v1", seed, epoch, str(arguments["episode_uid"]), frame, index, split]
    digest = hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).hexdigest()
    text, variant = row["canonical"], "canonical"
    if split == "unseen" or (split == "train" and int(digest[:16], 16) / 2**64 >= 0.2):
        entry = int(digest[16:32], 16) % len(row[split])
        text, variant = row[split][entry], f"{split}:{entry}"
    return {
        "prompt": text,
        "task": text,
        "prompt_id": prompt_id,
        "prompt_variant": variant,
        "language_seed": seed,
        "language_epoch": epoch,
    }


def failure(state):
    """A stored failure as `Type: message`."""
    assert state["status"] == "FAILURE", state
    return f"{state['result']['exc_type']}: {state['result']['exc_message'][0]}"


def succeeded(states):
    return {state["status"] for state in states} == {"SUCCESS"}
