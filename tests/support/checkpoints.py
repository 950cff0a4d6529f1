"""Small checkpoints with random weights and real tokenizers, saved by transformers."""

import json
import shutil
from functools import cache

from tests.support.jobs import SST2, TINYBERT

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
TOKENIZERS = {
    "bert": TINYBERT,
    "distilbert": SST2,
    "roberta": "FacebookAI/roberta-base",
    "deberta-v2": TINYBERT,  # its own is slow to load, and has tests of its own
    "modernbert": "answerdotai/ModernBERT-base",
}
_CONFIGS = {
    "bert": _SIZES,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 2},
    "roberta": _SIZES | {"max_position_embeddings": 514, "type_vocab_size": 1},
    "deberta-v2": _SIZES
    | {
        "pooler_hidden_size": 32,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "position_buckets": 256,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
    "modernbert": _SIZES | {"local_attention": 16, "max_position_embeddings": 512},
}


@cache
def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(str(name))


def write(folder, model_type, labels=1, **changes):
    """The weights are large enough that attention is sharp, and a wrong position shows."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    words = tokenizer(TOKENIZERS[model_type])
    settings = _CONFIGS[model_type] | {"vocab_size": len(words) + 8, "num_labels": labels} | changes
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model(model_type, **settings)
    )
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name.lower() and name.endswith("weight")), 0.25)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def copy(source, folder):
    from models.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(str(source))
    for name in (*checkpoint.small_files, *checkpoint.weight_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | changes))
