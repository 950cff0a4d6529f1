"""The graph operations in MIL, for static shapes, and a package with a function for each."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np

from models.cache import files_in
from models.graphs.ops import MASKED, Array, Graph, Ops
from models.rows import Bucket
from models.runtimes.coreml.apple import ct

mil = ct.converters.mil.mil
mb = mil.Builder
TARGET = ct.target.macOS15
_SMALLEST_FP16_EPSILON = 1.2e-7  # less rounds to 0


def save_package(graph: Graph, buckets: Sequence[Bucket], precision: str, path: Path) -> None:
    ops, program = MilOps(np.float16 if precision == "fp16" else np.float32), mil.Program()
    for bucket in buckets:
        shapes = {
            name: (bucket.lanes, bucket.markers if name == "markers" else bucket.length)
            for name in graph.backbone.inputs
        }
        inputs = {name: mb.placeholder(shape, mil.types.int32) for name, shape in shapes.items()}
        with mil.Function(inputs, opset_version=TARGET) as function:
            logits = graph.logits(ops, function.inputs)
            function.set_outputs([mb.cast(x=logits, dtype="fp32", name="logits")])
        program.add_function(bucket.name, function)
    program.default_function_name = buckets[0].name
    program.export_as_multifunction = True
    # The graph is written as it should run. The passes would fuse attention, and the fused
    # operation has dropped masks on the Neural Engine.
    program.skip_all_passes = True
    with redirect_stderr(io.StringIO()):  # its progress bars cannot be turned off
        ct.convert(
            program,
            source="milinternal",
            minimum_deployment_target=TARGET,
            compute_precision=ct.precision.FLOAT32,  # that is, add no casts
            skip_model_load=True,
            package_dir=str(path),
        )
    for file in files_in(path):
        file.chmod(0o644)  # it writes one for its owner only, and nodes may run as another user


class MilOps(Ops[Any]):
    hidden_part: int | None = None

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self._type_name = "fp16" if dtype is np.float16 else "fp32"
        self._stored: dict[object, tuple[str, Any]] = {}

    def _shared(self, identity: object, value: Callable[[], Array]) -> Any:
        """Constants with one `weight_id` are stored once, whichever functions use them."""
        if identity not in self._stored:
            self._stored[identity] = f"w{len(self._stored)}", value().astype(self._dtype, order="C")
        weight_id, stored = self._stored[identity]
        constant = mb.const(val=stored)
        constant.op.weight_id = weight_id
        return constant

    def weight(self, value: Array) -> Any:
        return self._shared(id(value), lambda: value)  # the graph keeps `value`, and so its id

    def embed(self, table: Array, ids: Any) -> Any:
        return mb.gather(x=self.weight(table), indices=ids, axis=0)

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        return mb.linear(x=x, weight=self.weight(weight), bias=self.weight(bias))

    def layer_norm(self, x: Any, scale: Array, bias: Array, epsilon: float) -> Any:
        if self._dtype is np.float16:
            epsilon = max(epsilon, _SMALLEST_FP16_EPSILON)
        gamma, beta = self.weight(scale), self.weight(bias)
        return mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=self._dtype(epsilon))

    def add(self, a: Any, b: Any) -> Any:
        return mb.add(x=a, y=b)

    def multiply(self, a: Any, b: Any) -> Any:
        return mb.mul(x=a, y=b)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return mb.matmul(x=a, y=b, transpose_y=transpose_b)

    def softmax(self, x: Any) -> Any:
        return mb.softmax(x=x, axis=-1)

    def gelu(self, x: Any) -> Any:
        return mb.gelu(x=x, mode="EXACT")

    def relu(self, x: Any) -> Any:
        return mb.relu(x=x)

    def silu(self, x: Any) -> Any:
        return mb.mul(x=x, y=mb.sigmoid(x=x))

    def tanh(self, x: Any) -> Any:
        return mb.tanh(x=x)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return mb.reshape(x=x, shape=[size or x.shape[axis] for axis, size in enumerate(shape)])

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return mb.transpose(x=x, perm=list(order))

    def mirror(self, x: Any) -> Any:
        return self.transpose(x, (0, 1, 3, 2))

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        """A product with one-hot rows, which every compute unit can run."""
        column = self.reshape(markers, (0, *[1] * (axis - 1), -1, 1))
        hot = mb.equal(x=column, y=np.arange(x.shape[axis], dtype=np.int32))
        return mb.matmul(x=mb.cast(x=hot, dtype=self._type_name), y=x)

    def mask(self, segments: Any) -> Any:
        down, across = self.reshape(segments, (0, 1, -1, 1)), self.reshape(segments, (0, 1, 1, -1))
        apart = mb.cast(x=mb.not_equal(x=down, y=across), dtype=self._type_name)
        return mb.mul(x=apart, y=self._dtype(MASKED))

    def nearby(self, mask: Any, reach: int) -> Any:
        slots = np.arange(mask.shape[-1])

        def far() -> Any:
            return (np.abs(slots - slots[:, None]) > reach) * np.float32(MASKED)

        return mb.add(x=mask, y=self._shared(("far", len(slots), reach), far))

    def by_distance(self, x: Any, table: Array) -> Any:
        """Reading rows of 2L products as rows of 2L - 1 shifts each by one: no gather is needed."""
        lanes, heads, length, _ = x.shape
        middle = table.shape[1] // 2
        near = self._shared(
            (id(table), length), lambda: table[None, :, middle - length : middle + length]
        )
        # [B, H, 2L, L], and not one flat axis: the Neural Engine takes none past 16,384.
        halves = self.reshape(self.matmul(x, near, transpose_b=True), (0, 0, -1, length))
        shifted = mb.slice_by_size(
            x=halves, begin=[0, 0, 1, 0], size=[lanes, heads, 2 * length - 1, length]
        )
        rows = self.reshape(shifted, (0, 0, length, -1))
        return mb.slice_by_size(x=rows, begin=[0, 0, 0, 0], size=[lanes, heads, length, length])
