"""Every call into Apple's framework: compile, load, predict, and ask where operations run."""

import logging
import platform
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bucketline.errors import ModelUnavailable
from models.cache import build_once, content_digest, files_in, workspace
from models.rows import Bucket
from models.runtimes.base import Request

# On import it warns about each library it could convert from, and off macOS about predicting.
logging.getLogger("coremltools").setLevel(logging.ERROR)
try:
    import coremltools as ct
except ImportError:
    raise ModelUnavailable("coremltools is not installed; install the `coreml` extra") from None

__all__ = ["Function", "compiled_folder", "ct", "within_budget"]
_COMPILED = "model.mlmodelc"

# Core ML lets go of a call's arrays on its own thread, without the GIL, and crashes if that frees
# them. So inputs are copied into arrays that live as long as the process.
_BUFFERS: dict[tuple[Path, str | None, int], dict[str, Any]] = {}


def compiled_folder(request: Request, package: Path) -> Path:
    """Where this macOS's compiled copy of a package is kept, with the verdicts on it."""
    owner = request.source, request.max_tokens, package.parts[-2:]
    digest = content_digest(files_in(package))
    return workspace(request.cache_dir / "coreml", owner, digest, platform.mac_ver()[0])


class Function:
    """One static shape of a package, compiled and loaded."""

    def __init__(self, request: Request, package: Path, name: str | None = None) -> None:
        def write(folder: Path) -> None:
            folder.mkdir()
            ct.models.utils.compile_model(str(package), str(folder / _COMPILED))

        # Core ML keeps its device code by path, so a path only ever holds one package.
        self._path = build_once(compiled_folder(request, package) / "compiled", write) / _COMPILED
        self._name, self._units = name, ct.ComputeUnit[request.compute_units]
        self._model = ct.models.CompiledMLModel(str(self._path), self._units, function_name=name)

    def predict(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        """The `logits` of each set of inputs, from one call of `predict`."""
        held = []
        for slot, inputs in enumerate(calls):
            buffers = _BUFFERS.setdefault((self._path, self._name, slot), {})
            for name, value in inputs.items():
                if name not in buffers:
                    buffers[name] = np.empty(value.shape, value.dtype)
                buffers[name][...] = value
            held.append(dict(buffers))
        return [outputs["logits"] for outputs in self._model.predict(held)]

    def placement(self) -> dict[str, int]:
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(str(self._path), self._units)
        operations = plan.model_structure.program.functions[self._name or "main"].block.operations
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, operations)
        devices = (type(usage.preferred_compute_device).__name__ for usage in usages if usage)
        return dict(
            Counter(name.removeprefix("ML").removesuffix("ComputeDevice") for name in devices)
        )


def within_budget(request: Request, wanted: Iterable[tuple[Bucket, Path]]) -> list[Bucket]:
    """The first bucket, then as many more as memory allows, each counted at its package's size.

    The rest are never offered, so no bucket is ever unloaded: loading one again can take a minute.
    """
    megabytes = request.coreml_memory_mb
    left = megabytes * 2**20 if megabytes else psutil.virtual_memory().total // 2
    chosen: list[Bucket] = []
    for bucket, package in wanted:
        left -= sum(path.stat().st_size for path in files_in(package))
        if left >= 0 or not chosen:
            chosen.append(bucket)
    return sorted(chosen)
