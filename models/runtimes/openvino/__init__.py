"""OpenVINO on the CPU.

One compiled model with dynamic shapes serves every bucket. Static ones are about 5% faster on
BERT, but each would hold its own copy of the weights and take its own time to compile.
"""

import mmap
import shutil
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from models.cache import build_once, file_state, key, remember, workspace
from models.checkpoint import Checkpoint
from models.graphs.inputs import Layout
from models.graphs.ops import Array, Graph
from models.rows import Batch, Bucket, smallest_batch
from models.runtimes.base import Inspection, Loaded, Request, Stream, code_digest
from models.runtimes.openvino.fp32 import Fp32Ops
from models.runtimes.openvino.mixed import MixedOps
from models.runtimes.openvino.ops import OpenVinoOps, op, openvino

if TYPE_CHECKING:
    from models.probes import Probes

# Rows share lanes, so a few shapes stay full. Each new shape costs kernels, in time and memory.
# In bf16, a slot costs about 6% more in a lane whose length is not a multiple of 16.
LENGTHS = (*range(32, 256, 16), 256, 288, 320, 352, 384, 448, 512)
# For the full batches of a wide model in fp32, whose empty slots cost more than new shapes do.
FINE_LENGTHS = (*range(32, 256, 8), *range(256, 384, 16), *range(384, 513, 32))
_LONG_LENGTHS = (640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144, 8192)


class Variant(NamedTuple):
    """One way to build a graph."""

    precision: str  # of its products
    ops: type[OpenVinoOps]
    hint: str


VARIANTS = {
    "fp32": Variant("fp32", Fp32Ops, "f32"),
    "fp16": Variant("fp16", OpenVinoOps, "f16"),
    "bf16": Variant("bf16", OpenVinoOps, "bf16"),
    "mixed": Variant("bf16", MixedOps, "dynamic"),
}
# For a CPU's 16-bit type, the variants to try, fastest first.
_CANDIDATES = {"bf16": ("bf16", "mixed"), "fp16": ("fp16",)}


def ladder(checkpoint: Checkpoint, precision: str) -> list[Bucket]:
    """For each of LENGTHS a full batch and a single lane, and some sizes between.

    A narrow model needs large batches, or calls cost as much as their arithmetic. A wide one
    reaches the cores' matrix rate sooner, and small jobs wait for its batches.
    """
    longest, width = checkpoint.length, checkpoint.backbone_config["hidden_size"]
    tokens = 2048 if width < 256 else 1024 if width < 768 else 640

    def full(length: int) -> int:
        return min(round(tokens / length), checkpoint.architecture.most_scores // length**2) or 1

    lengths = {min(length, longest) for length in (*LENGTHS, *_LONG_LENGTHS)}
    shapes = {(length, lanes) for length in lengths for lanes in (1, full(length))}
    if width >= 256:
        shapes |= {(length, -(-full(length) // 2)) for length in lengths}
        if precision == "fp32":
            shapes |= {(length, full(length)) for length in FINE_LENGTHS if length <= longest}
    between = (size for size in (256, 512, 1024) if size < tokens)
    shapes |= {(length, size // length) for size in between for length in lengths & {64, 128, 256}}
    return [Bucket(length, lanes, markers=length) for length, lanes in sorted(shapes)]


def build_model(graph: Graph, variant: str) -> Any:
    inputs = {
        name: op.parameter([-1, -1], openvino.Type.i32, name=name) for name in graph.backbone.inputs
    }
    ops = VARIANTS[variant].ops(inputs["input_ids"], VARIANTS[variant].precision)
    return openvino.Model([graph.logits(ops, inputs)], list(inputs.values()))


class OpenVinoRuntime:
    def __init__(self, request: Request) -> None:
        self._request, self._core = request, openvino.Core()
        self._checkpoint = checkpoint = request.checkpoint()
        self._folder = workspace(
            request.cache_dir / "openvino",
            (checkpoint.source, checkpoint.length),
            checkpoint.digest,
            checkpoint.length,
            code_digest("openvino"),
            openvino.get_version(),
        )
        self._ladder = partial(ladder, checkpoint)
        self._stream = partial(_stream, checkpoint.length)
        self._graph = cache(checkpoint.graph)
        variant, note = self._choose_variant()
        self._compiled, precision = self._compile(variant), VARIANTS[variant].precision
        self._graph.cache_clear()
        buckets = self._ladder(precision)
        self.loaded = Loaded(
            "openvino",
            precision,
            checkpoint.digest,
            checkpoint.folder,
            buckets,
            note,
            checkpoint.outputs,
        )

    def stream(self) -> Stream:
        return self._stream(self._compiled)

    def is_ready(self, bucket: Bucket) -> bool:
        return True

    def prepare(self, bucket: Bucket) -> None:
        """Every bucket is ready from the start."""

    def inspect(self, bucket: Bucket) -> Inspection:
        return self._probes.inspect(self.stream(), bucket, placement={})

    @cached_property
    def _probes(self) -> "Probes":
        from models.probes import Probes

        def compute() -> list[Any]:
            return Probes.compute(self._checkpoint, self._graph()).as_json()

        return Probes.from_json(remember(self._folder / "probes.json", compute))

    def _choose_variant(self) -> tuple[str, str | None]:
        if self._request.precision == "fp32":
            return "fp32", None
        native = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        half = next((name for name in _CANDIDATES if name.upper() in native), None)
        if half is None:
            return "fp32", "this CPU has no 16-bit arithmetic"
        if self._request.precision == "half":
            return half, None

        def judge(variant: str) -> str:
            stream = self._stream(self._compile(variant))
            if fault := self._probes.fault(stream, self._ladder(half)):
                shutil.rmtree(self._folder / variant, ignore_errors=True)
            return fault or ""

        cpu, note = key(self._core.get_property("CPU", "FULL_DEVICE_NAME"), native), None
        for variant in _CANDIDATES[half]:
            fault = remember(
                self._folder / f"verdict-{variant}-{cpu}.json", partial(judge, variant)
            )
            if not fault:
                return variant, note and f"{note}, unless its sums and norms are fp32"
            note = note or f"{half} {fault}"
        return "fp32", note

    def _compile(self, variant: str) -> Any:
        def write(folder: Path) -> None:
            model = build_model(self._graph(), variant)
            openvino.save_model(
                model, folder / "model.xml", compress_to_fp16=variant in ("bf16", "fp16")
            )

        options = {
            "INFERENCE_PRECISION_HINT": VARIANTS[variant].hint,
            "NUM_STREAMS": self._request.streams,
            "INFERENCE_NUM_THREADS": self._request.threads,
            "ENABLE_CPU_PINNING": False,  # other models and the worker share these cores
        }
        folder = build_once(self._folder / variant, write)
        mapped = _mapped(folder / "model.bin", file_state(folder / "model.bin"))
        weights = openvino.Tensor(np.frombuffer(mapped, np.uint8), shared_memory=True)
        model = self._core.read_model((folder / "model.xml").read_bytes(), weights)
        compiled = self._core.compile_model(model, "CPU", options)
        # The first call copies most weights into the kernels' layout. Without this, the file's
        # pages would stay in the process too.
        self._stream(compiled)(smallest_batch(self._ladder(variant)[0]))
        mapped.madvise(mmap.MADV_DONTNEED)
        return compiled


@cache
def _mapped(path: Path, state: object) -> mmap.mmap:
    """Kept for good, because a compiled model reads its weights without holding on to them."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _stream(longest: int, compiled: Any) -> Stream:
    request, names = compiled.create_infer_request(), [port.any_name for port in compiled.inputs]

    def run(batch: Batch) -> Array:
        layout = Layout(batch, longest, all_markers=False)
        for number, name in enumerate(names):
            request.set_input_tensor(
                number, openvino.Tensor(layout.inputs[name], shared_memory=True)
            )
        return layout.read(request.infer(share_outputs=True)[0])

    return run
