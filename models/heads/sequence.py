"""transformers' `ForSequenceClassification` heads: one logit, or one for each fixed label."""

from models.graphs.layers import ACTIVATIONS, activate
from models.graphs.ops import Ops
from models.graphs.weights import Weights
from models.rules import Config


class SequenceHead:
    def __init__(
        self,
        weights: Weights,
        config: Config,
        dense: str,
        activation: str,
        norm: str | None,
        output: str,
    ) -> None:
        """`activation` names a function, or the setting that does. The others name weights."""
        self.dense = weights.linear(dense, biased=config.get("classifier_bias", True))
        self.activation = activation if activation in ACTIVATIONS else config[activation]
        self.norm = weights.norm(norm, config) if norm else None
        self.output = weights.linear(output)

    def __call__[T](self, ops: Ops[T], x: T) -> T:
        x = activate(ops, self.activation, self.dense(ops, x))
        return self.output(ops, self.norm(ops, x) if self.norm else x)
