"""The first layer's query, key and value as lookups, not products.

Their input is a layer norm of summed embeddings. A linear layer on that is a sum of rows from
tables projected beforehand, times one number a slot. That is 4% to 7% of a small model's time.
In 16 bits, the rounding of that number moves the scores too far for the gain.
"""

from collections.abc import Callable
from functools import reduce
from itertools import starmap
from typing import Any

import numpy as np

from models.graphs.ops import Array
from models.runtimes.openvino.ops import OpenVinoOps, ints, op, scalar

_LARGEST_TABLE = 4_000_000  # numbers; each projection adds a table this large to the node's memory


class LookupOps(OpenVinoOps):
    def __init__(self, ids: Any, precision: str) -> None:
        super().__init__(ids, precision)
        # By the names of nodes: the lookups that one adds up, and how to project one.
        self._lookups: dict[str, list[tuple[Array, Any]]] = {}
        self._projections: dict[str, Callable[[Array, Array], Any]] = {}

    def embed(self, table: Array, ids: Any) -> Any:
        rows = super().embed(table, ids)
        if table.size <= _LARGEST_TABLE:
            self._lookups[rows.name] = [(table, ids)]
        return rows

    def add(self, a: Any, b: Any) -> Any:
        total = super().add(a, b)
        if a.name in self._lookups and b.name in self._lookups:
            self._lookups[total.name] = self._lookups[a.name] + self._lookups[b.name]
        return total

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        if x.name not in self._lookups:
            return super().layer_norm(x, scale, bias, epsilon)
        lookups = [
            (table - table.mean(1, keepdims=True), ids) for table, ids in self._lookups[x.name]
        ]
        centred = self._sum(lookups)
        variance = op.reduce_mean(op.multiply(centred, centred), ints(-1), keep_dims=True)
        factor = op.power(op.add(variance, scalar(epsilon, np.float32)), scalar(-0.5, np.float32))

        def project(weight: Array, offset: Array) -> Any:
            projected = self._sum([(table @ (weight * scale).T, ids) for table, ids in lookups])
            return op.add(op.multiply(projected, factor), self.weight(weight @ bias + offset))

        scaled = op.multiply(op.multiply(centred, factor), self.weight(scale))
        normal = op.add(scaled, self.weight(bias))
        self._projections[normal.name] = project
        return normal

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        if project := self._projections.get(x.name):
            return project(weight, bias)
        return super().linear(x, weight, bias)

    def _sum(self, lookups: list[tuple[Array, Any]]) -> Any:
        return reduce(op.add, starmap(super().embed, lookups))
