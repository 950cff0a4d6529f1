"""Every kind of checkpoint that is implemented, by its `model_type` and its head."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from models.backbones import bert, deberta, modernbert
from models.graphs.ops import Backbone, Head
from models.graphs.weights import Weights
from models.heads.gliner2 import Gliner2Head
from models.heads.sequence import SequenceHead
from models.rules import Config

type HeadName = Literal["sequence", "gliner2"]


class Architecture(NamedTuple):
    # Refuses what the backbone does not implement. Gives the settings back with their defaults,
    # and with `hidden_size` and `max_position_embeddings` as the width and the longest row.
    settings: Callable[[Config], Config]
    backbone: Callable[[Weights, Config, int], Backbone]  # takes the longest row last
    prefix: str  # of the backbone's weights
    head: Callable[[Weights, Config], Head]
    # Attention scores for one head in one call. They are most of a call's memory.
    most_scores: int = 4 * 512**2
    score_terms: int = 1  # how many products make up an attention score


def _sequence(
    dense: str, activation: str, output: str = "classifier", norm: str | None = None
) -> Callable[[Weights, Config], Head]:
    return partial(SequenceHead, dense=dense, activation=activation, norm=norm, output=output)


_ROBERTA = Architecture(
    bert.roberta_settings,
    bert.Bert,
    "roberta",
    _sequence("classifier.dense", "tanh", "classifier.out_proj"),
)
_DEBERTA = Architecture(
    deberta.settings,
    deberta.Deberta,
    "deberta",
    _sequence("pooler.dense", "pooler_hidden_act"),
    most_scores=512**2,
    score_terms=deberta.SCORE_TERMS,
)
ARCHITECTURES: dict[tuple[str, HeadName], Architecture] = {
    ("bert", "sequence"): Architecture(
        bert.settings, bert.Bert, "bert", _sequence("bert.pooler.dense", "tanh")
    ),
    ("roberta", "sequence"): _ROBERTA,
    ("xlm-roberta", "sequence"): _ROBERTA,
    ("distilbert", "sequence"): Architecture(
        bert.distilbert_settings,
        partial(bert.Bert, names=bert.DISTILBERT_LAYER),
        "distilbert",
        _sequence("pre_classifier", "relu"),
    ),
    ("deberta-v2", "sequence"): _DEBERTA,
    ("deberta-v2", "gliner2"): _DEBERTA._replace(prefix="encoder", head=Gliner2Head),
    ("modernbert", "sequence"): Architecture(
        modernbert.settings,
        modernbert.ModernBert,
        "model",
        _sequence("head.dense", "classifier_activation", norm="head.norm"),
    ),
}
