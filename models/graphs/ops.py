"""The operations a graph may use. Each runtime implements them on its own kind of tensor.

Shapes in comments: B lanes, L slots a lane, M markers a lane, W width, H heads, D = W / H.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from models.graphs.weights import Linear

type Array = NDArray[np.float32]
MASKED = -1e4  # finite in fp16, with room for a score to be added


class Ops[T](Protocol):
    # A wider feed-forward runs as a sum of parts about this wide. None keeps it whole.
    hidden_part: int | None

    def for_feed_forward(self) -> Ops[T]:
        """The operations for a layer's feed-forward, which may round more than these."""
        return self

    def weight(self, value: Array) -> T: ...

    def embed(self, table: Array, ids: T) -> T: ...

    def linear(self, x: T, weight: Array, bias: Array) -> T:
        """x @ weight.T + bias"""

    def layer_norm(self, x: T, scale: Array, bias: Array, epsilon: float) -> T: ...

    def add(self, a: T, b: T) -> T: ...

    def multiply(self, a: T, b: T) -> T: ...

    def matmul(self, a: T, b: T, transpose_b: bool = False) -> T: ...

    def softmax(self, x: T) -> T: ...

    def gelu(self, x: T) -> T: ...

    def relu(self, x: T) -> T: ...

    def silu(self, x: T) -> T: ...

    def tanh(self, x: T) -> T: ...

    def reshape(self, x: T, shape: Sequence[int]) -> T:
        """A 0 keeps that axis as it is."""

    def transpose(self, x: T, order: Sequence[int]) -> T: ...

    def mirror(self, x: T) -> T:
        """[B, H, L, L], with the last two axes swapped."""

    def pick(self, x: T, markers: T, axis: int) -> T:
        """Each lane's slots at its markers [B, M]: L becomes M along `axis`."""

    def mask(self, segments: T) -> T:
        """[B, L] -> [B, 1, L, L]: 0 where two slots hold the same row, else MASKED."""

    def nearby(self, mask: T, reach: int) -> T:
        """The mask, with MASKED added where two slots are more than `reach` apart."""

    def by_distance(self, x: T, table: Array) -> T:
        """[B, H, L, D] -> [B, H, L, L]: x[i] . table[:, N + j - i], for a table [H, 2N, D]."""


class Backbone(Protocol):
    inputs: tuple[str, ...]
    words: Array  # the embedding of each token id
    multiplies_per_token: int

    def __call__(self, ops: Ops[Any], inputs: Mapping[str, Any]) -> Any:
        """[B, M, W]"""


class Head(Protocol):
    output: Linear  # its last layer

    def __call__(self, ops: Ops[Any], x: Any) -> Any:
        """[B, M, W] -> [B, M, logits for each marker]"""


class Graph(NamedTuple):
    backbone: Backbone
    head: Head

    def logits(self, ops: Ops[Any], inputs: Mapping[str, Any]) -> Any:
        """Each lane's logits, marker by marker."""
        return ops.reshape(self.head(ops, self.backbone(ops, inputs)), (0, -1))
