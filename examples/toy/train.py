"""Train the toy classifier and write the toy bank: `python -m examples.toy.train`.

The toy has GLiNER2's format and knows only the labels in `tickets.py`. It exists so that the demo
and the tests need no large download. Training takes a few minutes on two cores.
"""

import json
import random
import string
from array import array
from typing import Any

import torch
from gliner2 import ExtractorConfig, GLiNER2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from torch.nn import functional
from transformers import DebertaV2Config, PreTrainedTokenizerFast

from bucketline.jobs import Head, Limits
from examples.toy.tickets import HEADS, ticket
from models.encoding.schemas import SchemaEncoder
from models.encoding.splitter import split_words
from models.sources import TOY_BANK, TOY_CLASSIFIER

STEPS, BATCH, WIDTH = 1600, 32, 64
LABELS = [label for options in HEADS.values() for label in options]


def new_model(chance: random.Random) -> Any:
    special = {
        "pad_token": "[PAD]",
        "cls_token": "[CLS]",
        "sep_token": "[SEP]",
        "unk_token": "[UNK]",
    }
    # Every word of the tickets is a piece, and other text falls back to characters.
    texts = [*(ticket(chance)[0] for _ in range(5000)), *LABELS, *HEADS, "( ) :"]
    words = {f"▁{word}" for text in texts for run in text.split() for word in split_words(run)}
    characters = "▁" + string.ascii_letters + string.digits + string.punctuation
    pieces = [(token, 0.0) for token in special.values()]
    pieces += [(piece, -6.0) for piece in (*sorted(words), *characters)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    spaces = normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " ")
    tokenizer.normalizer = normalizers.Sequence(
        [spaces, normalizers.NFC(), normalizers.Strip(left=False)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    encoder = DebertaV2Config(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        attention_probs_dropout_prob=0,
    )
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    return GLiNER2(ExtractorConfig(model_name="toy"), encoder_config=encoder, tokenizer=fast)


def example(
    encoder: SchemaEncoder, chance: random.Random
) -> tuple[array, tuple[int, ...], list[str], set[str]]:
    """Token ids, marker positions, the label at each marker, and the true labels."""
    text, truth = ticket(chance)
    heads = {}
    for name in chance.sample(list(HEADS), chance.randint(1, 3)):
        others = [label for label in HEADS[name] if label != truth[name]]
        labels = [truth[name], *chance.sample(others, chance.randint(1, len(others)))]
        heads[name] = Head(labels=chance.sample(labels, len(labels)))
    [row], *_ = encoder.encode(text, heads, "error", Limits())
    offered = [label for head in heads.values() for label in head.labels]
    return array("i", row.tokens), row.markers, offered, set(truth.values())


def train(model: Any, encoder: SchemaEncoder, chance: random.Random) -> None:
    # Matching a label to a text is slow to emerge, so a side loss names each from its own slots.
    namer = torch.nn.Linear(WIDTH, len(LABELS))
    optimizer = torch.optim.AdamW([*model.parameters(), *namer.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=STEPS, pct_start=0.1
    )
    model.train()
    for step in range(STEPS):
        rows, markers, offered, truths = zip(
            *(example(encoder, chance) for _ in range(BATCH)), strict=True
        )
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        states = model.encoder(input_ids=ids, attention_mask=ids > 0).last_hidden_state
        at = torch.cat([states[n, list(positions)] for n, positions in enumerate(markers)])
        names = torch.tensor([LABELS.index(label) for labels in offered for label in labels])
        right = [
            float(label in truth)
            for labels, truth in zip(offered, truths, strict=True)
            for label in labels
        ]
        ends = states[torch.arange(BATCH), (ids > 0).sum(1) - 1]
        present = torch.tensor([[float(label in truth) for label in LABELS] for truth in truths])
        loss = functional.binary_cross_entropy_with_logits(
            model.classifier(at)[:, 0], torch.tensor(right)
        )
        side = functional.cross_entropy(namer(at), names)
        side += functional.binary_cross_entropy_with_logits(namer(ends), present)
        optimizer.zero_grad()
        (loss + side * (1 - step / STEPS)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def toy_bank() -> dict[str, Any]:
    frames = [
        "Please {}.",
        "Now {}.",
        "Could you {}?",
        "Slowly {}.",
        "Next, {}.",
        "Try to {}.",
        "Time to {}.",
        "Gently {}.",
        "Kindly {}.",
        "The goal is to {}.",
    ]
    prompts = {}
    for task, thing, verbs in (
        ("fold_towel", "the towel", ["fold", "fold up", "double over", "neatly fold"]),
        ("water_plant", "the fern", ["water", "sprinkle", "give water to", "pour water on"]),
    ):
        texts = [frame.format(f"{verb} {thing}") for frame in frames for verb in verbs]
        canonical = f"{verbs[0].capitalize()} {thing}."
        row = {"status": "generated", "task": task, "canonical": canonical}
        prompts[f"{task}/0"] = row | {"train": texts[:32], "unseen": texts[32:]}
    return {"sampling": {"canonical_probability": 0.2}, "prompts": prompts}


def main() -> None:
    TOY_BANK.write_text(json.dumps(toy_bank(), indent=1) + "\n")
    torch.manual_seed(0)
    chance = random.Random(0)
    model = new_model(chance)
    model.save_pretrained(str(TOY_CLASSIFIER))  # the encoder reads its tokenizer from there
    train(model, SchemaEncoder(TOY_CLASSIFIER, 512), chance)
    model.save_pretrained(str(TOY_CLASSIFIER))


if __name__ == "__main__":
    main()
