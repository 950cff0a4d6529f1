"""Serving our own Core ML builds: a function for each bucket, checked against fp32 probes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from models.cache import build_once, content_digest, files_in, workspace
from models.checkpoint import Checkpoint
from models.graphs.inputs import Layout
from models.graphs.ops import Array
from models.probes import Probes
from models.rows import Batch, Bucket
from models.runtimes.base import Build, Examiner, Function, Request, Stream, Verdict, code_digest
from models.runtimes.coreml.apple import Compiled, ct, devices, loaded_megabytes, system_folder
from models.runtimes.coreml.build import buckets_for, write_build
from models.runtimes.coreml.manifest import PACKAGE, PROBES, Manifest
from models.sources import read_json

# Large packages with several functions are reported to load only without the Neural Engine, which
# also has no fp32.
_DEVICES = {
    "fp16": ("CPU_AND_GPU", "CPU_AND_NE", "ALL", "CPU_ONLY"),
    "fp32": ("CPU_AND_GPU", "CPU_ONLY"),
}


@dataclass(kw_only=True)
class Built(Build):
    """Its `tokenizer_folder` is the build's folder."""

    checkpoint: Checkpoint | None  # what to make that from, unless it is the user's

    def make(self) -> None:
        if self.checkpoint:
            build_once(self.tokenizer_folder, partial(write_build, self.checkpoint, self.precision))
        self._compiled()

    def discard(self) -> None:
        for folder in (self.folder / "compiled", self.checkpoint and self.tokenizer_folder):
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def load(self, function: Function, device: str) -> list[Stream]:
        manifest = Manifest.load(self.tokenizer_folder)
        predict = self._compiled().load(device, function.name)

        def run(batch: Batch) -> Array:
            layout = Layout(batch, manifest.length, all_markers=True)
            [logits] = predict([{name: layout.inputs[name] for name in manifest.inputs}])
            return layout.read(logits)

        return [run]

    def examiner(self) -> Examiner:
        probes = Probes.from_json(read_json(self.tokenizer_folder / PROBES, list))

        def examine(function: Function, stream: Stream) -> Verdict:
            [bucket] = function.buckets
            takes_all = function.reach == self.functions[0].reach
            return (probes if takes_all else probes.for_bucket(bucket)).examine(stream, [bucket])

        return examine

    def megabytes(self, function: Function) -> float:
        return loaded_megabytes(self.tokenizer_folder / PACKAGE)

    def has_placement(self, function: Function) -> bool:
        """Core ML's plan covers only a package's default function."""
        return function == self.functions[0]

    def placement(self, function: Function, device: str) -> dict[str, int]:
        return self._compiled().placement(device, function.name)

    def _compiled(self) -> Compiled:
        package = self.tokenizer_folder / PACKAGE
        return Compiled(package, self.folder / "compiled", self.request.cache_dir)


def of_folder(request: Request, folder: Path, manifest: Manifest) -> Built:
    version = content_digest(files_in(folder / PACKAGE))
    return _built(request, folder, manifest.precision, manifest.buckets, version, manifest)


def of_checkpoint(request: Request, checkpoint: Checkpoint, precision: str) -> Built:
    version = checkpoint.digest, checkpoint.length, code_digest("coreml"), ct.__version__
    parent = workspace(
        request.cache_dir / "coreml", (checkpoint.source, checkpoint.length), *version
    )
    buckets = buckets_for(checkpoint)
    return _built(request, parent / precision, precision, buckets, version, checkpoint)


def _built(
    request: Request,
    folder: Path,
    precision: str,
    buckets: Sequence[Bucket],
    version: object,
    model: Manifest | Checkpoint,
) -> Built:
    name = f"coreml {precision}"
    return Built(
        request,
        "coreml",
        name,
        precision,
        devices(request, _DEVICES[precision]),
        [Function(bucket.name, (bucket,)) for bucket in buckets],
        system_folder(request, name, version, code_digest("coreml")),
        model.digest,
        folder,
        model.outputs,
        checkpoint=model if isinstance(model, Checkpoint) else None,
    )
