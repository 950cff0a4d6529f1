"""GLiNER2's classifier: a two-layer MLP on each label's marker."""

from models.graphs.ops import Ops
from models.graphs.weights import Weights
from models.rules import Config, Rules

RULES: Rules = {
    "architecture": (None, [None, "span", "boundary"]),
    "architecture_version": (1, [1]),
}


class Gliner2Head:
    def __init__(self, weights: Weights, config: Config) -> None:
        self.hidden = weights.linear("classifier.0")
        # A `boundary` head has a temperature, and may have a dropout that takes a number.
        output = weights.linear(f"classifier.{3 if 'classifier.3.bias' in weights else 2}")
        is_boundary = config.get("architecture") == "boundary"
        boundary = (config.get("boundary_head") or {}) if is_boundary else {}
        self.output = output.scaled(1 / boundary.get("classification_temperature", 1.0))

    def __call__[T](self, ops: Ops[T], x: T) -> T:
        return self.output(ops, ops.relu(self.hidden(ops, x)))
