"""OpenVINO on the CPU.

A compiled model with dynamic shapes serves every bucket. Static ones are about 5% faster on
BERT, but each would hold its own copy of the weights and take its own time to compile.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from models import machine, progress
from models.cache import build_once, remember, workspace
from models.checkpoint import Checkpoint
from models.graphs.ops import Graph
from models.runtimes.base import (
    Build,
    Examiner,
    Function,
    PassedOver,
    Request,
    Stream,
    Verdict,
    code_digest,
)
from models.runtimes.openvino import compiling
from models.runtimes.openvino.buckets import buckets_for, estimate
from models.runtimes.openvino.fp32 import Fp32Ops
from models.runtimes.openvino.int8 import Int8Ops
from models.runtimes.openvino.mixed import FeedForwardOps, MixedOps
from models.runtimes.openvino.ops import OpenVinoOps, op, openvino
from models.runtimes.refining import Refining, is_mostly_sure

_FP32_PROBES = 4  # with no rounding to measure, a short and a long row show a wrong kernel


class Variant(NamedTuple):
    """One way to build a graph."""

    precision: str  # of its products
    ops: type[OpenVinoOps]
    hint: str
    is_mostly_fp32: bool = False  # by the time that it takes


VARIANTS = {
    "fp32": Variant("fp32", Fp32Ops, "f32", is_mostly_fp32=True),
    "fp16": Variant("fp16", OpenVinoOps, "f16"),
    "bf16": Variant("bf16", OpenVinoOps, "bf16"),
    "mixed": Variant("bf16", MixedOps, "dynamic"),
    "feed-forward": Variant("bf16", FeedForwardOps, "dynamic", is_mostly_fp32=True),
    "int8": Variant("int8", Int8Ops, "f32"),
}
# For a CPU's 16-bit type, the variants to try, fastest first.
_HALVES = {"BF16": ("bf16", "mixed"), "FP16": ("fp16",)}


def builds(request: Request, checkpoint: Checkpoint) -> Iterator[Build | PassedOver]:
    folder = workspace(
        request.cache_dir / "openvino",
        (checkpoint.source, checkpoint.length),
        checkpoint.digest,
        checkpoint.length,
        code_digest("openvino"),
        openvino.get_version(),
    )
    native = compiling.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    halves = [(name,) for name in next((_HALVES[each] for each in _HALVES if each in native), ())]
    if not halves and request.precision != "fp32":
        yield PassedOver("openvino in 16 bits", "this CPU has no such arithmetic")
    fp32: list[tuple[str, ...]] = [("fp32",)]
    fast = halves[:1] or [("int8",)] * machine.has_vnni()
    refined = [(*each, "fp32") for each in fast if checkpoint.family == "reranker"]
    partly = [("feed-forward",)] * (("bf16",) in halves)
    auto = [*halves, *refined, *partly, *fp32]
    allowed = {"fp32": fp32, "half": halves or fp32, "auto": auto}
    for variants in allowed[request.precision]:
        precisions = [VARIANTS[variant].precision for variant in variants]
        buckets = buckets_for(checkpoint, VARIANTS[variants[0]].is_mostly_fp32)
        yield OpenVinoBuild(
            request,
            "openvino",
            f"openvino {'+'.join(variants)}",
            "+".join(precisions),
            ["CPU"],
            [Function("all buckets", buckets)],
            folder,
            checkpoint.digest,
            checkpoint.folder,
            checkpoint.outputs,
            estimate(checkpoint, buckets),
            checkpoint=checkpoint,
            variants=variants,
        )


def build_model(graph: Graph, variant: str) -> Any:
    inputs = {
        name: op.parameter([-1, -1], openvino.Type.i32, name=name) for name in graph.backbone.inputs
    }
    ops = VARIANTS[variant].ops(inputs["input_ids"], VARIANTS[variant].precision)
    return openvino.Model([graph.logits(ops, inputs)], list(inputs.values()))


@dataclass(kw_only=True)
class OpenVinoBuild(Build):
    checkpoint: Checkpoint
    variants: tuple[str, ...]  # for all rows, and perhaps a finer one for the unsure

    def make(self) -> None:
        for variant in self.variants:
            build_once(self.folder / variant, partial(self._write, variant))

    def _write(self, variant: str, folder: Path) -> None:
        progress.tell(f"building openvino {variant}")
        model = build_model(self.checkpoint.graph(), variant)
        is_half = variant in ("bf16", "fp16")
        openvino.save_model(model, folder / compiling.GRAPH, compress_to_fp16=is_half)

    def discard(self) -> None:
        shutil.rmtree(self.folder / self.variants[0], ignore_errors=True)

    def load(self, function: Function, device: str) -> list[Stream]:
        count, threads = self.request.streams, self.request.threads
        first, *finer = (
            compiling.Saved(self.folder / variant, VARIANTS[variant].hint, self.checkpoint.length)
            for variant in self.variants
        )
        streams = first.streams(count, threads)
        if count > 1:
            streams = compiling.with_every_core(streams, first, threads)
        for saved in finer:
            pairs = zip(streams, saved.streams(count, threads), strict=True)
            streams = [Refining(fast, fine, function.buckets) for fast, fine in pairs]
        return streams

    def examiner(self) -> Examiner:
        from models.probes import Probes

        most = _FP32_PROBES if self.precision == "fp32" else None

        def compute() -> list[Any]:
            return Probes.compute(self.checkpoint, self.checkpoint.graph(), most).as_json()

        probes = Probes.from_json(remember(self.folder / f"probes-{most or 'all'}.json", compute))
        if len(self.variants) > 1 and not is_mostly_sure(probes.logits):
            return lambda function, stream: Verdict("would run most rows twice")
        layers = self.checkpoint.backbone_config["num_hidden_layers"]
        return lambda function, stream: probes.examine(stream, function.buckets, layers)
