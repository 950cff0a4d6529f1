"""Serving our own Core ML builds, each checked against its fp32 probes."""

import math
import platform
from functools import partial
from pathlib import Path

from bucketline.errors import ModelUnavailable
from models.cache import build_once, key, remember, workspace
from models.checkpoint import Checkpoint
from models.graphs.inputs import Layout
from models.graphs.ops import Array
from models.probes import Probes
from models.rows import Batch, Bucket
from models.runtimes.base import Inspection, Loaded, Request, code_digest
from models.runtimes.coreml.apple import Function, compiled_folder, ct, within_budget
from models.runtimes.coreml.build import MANIFEST, PACKAGE, PROBES, Manifest, write_build
from models.runtimes.coreml.functions import FunctionRuntime
from models.sources import local_folder, read_json


class BuiltRuntime(FunctionRuntime):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        folder = local_folder(request.source)
        if folder is None or not (folder / MANIFEST).exists():
            checkpoint = request.checkpoint()
            folder = self._build(checkpoint, "fp32" if request.precision == "fp32" else "fp16")
        elif lost := (manifest := Manifest.load(folder)).damaged(folder):
            origin = self._origin(manifest, f"{lost[0]} is damaged", "a sound `bucketline build`")
            folder = self._build(origin, manifest.precision)
        self._open(folder)
        note = None
        if self._manifest.precision == "fp16" and request.precision != "half":
            fault = self._verdict() if request.precision == "auto" else "was not asked for"
            if fault:
                note = f"fp16 {fault}"
                origin = self._origin(self._manifest, note, "`bucketline build --precision fp32`")
                self._open(self._build(origin, "fp32"))
        manifest = self._manifest
        self.loaded = Loaded(
            "coreml",
            manifest.precision,
            manifest.digest,
            self._folder,
            self._buckets,
            note,
            manifest.outputs,
            request.max_tokens,
        )

    def _require_sound(self, function: Function, bucket: Bucket) -> None:
        found = self._probes.inspect(partial(self._run, function), bucket, placement={})
        accepted = self._request.precision == "half" and math.isfinite(found.error or 0)
        if found.fault and not accepted:
            self._verdict_path().unlink(missing_ok=True)  # the next load judges afresh
            raise RuntimeError(f"Core ML function {bucket.name} {found.fault}")

    def _inspect(self, function: Function, bucket: Bucket) -> Inspection:
        return self._probes.inspect(partial(self._run, function), bucket, function.placement())

    def _build(self, checkpoint: Checkpoint, precision: str) -> Path:
        folder = workspace(
            self._request.cache_dir / "coreml",
            (checkpoint.source, checkpoint.length),
            checkpoint.digest,
            checkpoint.length,
            code_digest("coreml"),
            ct.__version__,
        )
        return build_once(folder / precision, partial(write_build, checkpoint, precision))

    def _open(self, folder: Path) -> None:
        self._folder, self._manifest = folder, Manifest.load(folder)
        if self._manifest.family != self._request.family:
            raise ModelUnavailable(f"it is a {self._manifest.family}, not a {self._request.family}")
        self._probes = Probes.from_json(read_json(folder / PROBES, list))
        wanted = [(bucket, folder / PACKAGE) for bucket in self._manifest.buckets]
        self._buckets = within_budget(self._request, wanted)

    def _origin(self, manifest: Manifest, why: str, remedy: str) -> Checkpoint:
        """The checkpoint that a build was made from."""
        request, folder = self._request, local_folder(self._request.source)
        source = manifest.source if folder and (folder / MANIFEST).exists() else request.source
        try:
            checkpoint = Checkpoint.open(source, request.family, request.cache_dir, manifest.length)
            if not manifest.is_from(checkpoint):
                raise ModelUnavailable("it has changed since")
        except (ModelUnavailable, OSError) as error:
            raise ModelUnavailable(
                f"{why}, and it cannot be built again here from {manifest.source} ({error}); "
                f"copy a folder from {remedy}"
            ) from None
        return checkpoint

    def _verdict_path(self) -> Path:
        request = self._request
        name = key(self._buckets, request.compute_units, platform.mac_ver(), platform.node())
        return compiled_folder(request, self._folder / PACKAGE) / f"verdict-{name}.json"

    def _verdict(self) -> str:
        """What is wrong with the open build on this node, if anything. Judged once."""

        def judge() -> str:
            widest = max(self._buckets)
            for bucket in self._buckets:
                probes = self._probes if bucket == widest else self._probes.for_bucket(bucket)
                if fault := probes.fault(partial(self._run, self._load(bucket)), [bucket]):
                    return fault
            return ""

        return str(remember(self._verdict_path(), judge))

    def _load(self, bucket: Bucket) -> Function:
        return Function(self._request, self._folder / PACKAGE, bucket.name)

    def _run(self, function: Function, batch: Batch) -> Array:
        layout = Layout(batch, self._manifest.length, all_markers=True)
        [logits] = function.predict([{name: layout.inputs[name] for name in self._manifest.inputs}])
        return layout.read(logits)
