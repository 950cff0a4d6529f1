"""Every call into Apple's framework: compile, load, predict, and ask where operations run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bucketline.errors import ModelUnavailable
from models import machine, progress
from models.cache import build_once, files_in, link_copies, workspace
from models.runtimes.base import Request

# On import it warns about each library it could convert from, and off macOS about predicting.
logging.getLogger("coremltools").setLevel(logging.ERROR)
try:
    import coremltools as ct
except ImportError:
    raise ModelUnavailable("coremltools is not installed; install the `coreml` extra") from None

__all__ = ["WEIGHTS", "Compiled", "ct", "devices", "loaded_megabytes", "system_folder"]
WEIGHTS = "weight.bin"
_COMPILED = "model.mlmodelc"
# Others report that eight loaded functions of an 849 MB package held 8.9 GB.
_LOADED_PER_STORED = 8900 / 8 / 849

# Core ML lets go of a call's arrays on its own thread, without the GIL, and crashes if that frees
# them. So inputs are copied into arrays that live as long as the process.
_BUFFERS: dict[tuple[Path, str | None, int], dict[str, Any]] = {}


def devices(request: Request, likeliest_first: Sequence[str]) -> Sequence[str]:
    return likeliest_first if request.compute_units == "auto" else [request.compute_units]


def loaded_megabytes(package: Path) -> float:
    return sum(path.stat().st_size for path in files_in(package)) / 2**20 * _LOADED_PER_STORED


def system_folder(request: Request, name: str, *version: object) -> Path:
    """For a build's compiled copies and verdicts. Those of any other macOS are deleted."""
    parent = workspace(request.cache_dir / "coreml", "compiled", machine.system())
    return workspace(parent, (request.source, request.max_tokens, name), name, *version)


class Compiled:
    """A package, as this macOS compiles it."""

    def __init__(self, package: Path, folder: Path, cache_dir: Path) -> None:
        """Core ML keeps its device code by path, so `folder` must only ever hold this package."""

        def write(scratch: Path) -> None:
            progress.tell(f"compiling {package.name}")
            scratch.mkdir()
            ct.models.utils.compile_model(str(package), str(scratch / _COMPILED))
            link_copies(scratch, cache_dir / "coreml", WEIGHTS)

        self._path = build_once(folder, write) / _COMPILED

    def load(self, device: str, function: str | None = None) -> Predictor:
        return Predictor(self._path, device, function)

    def placement(self, device: str, function: str = "main") -> dict[str, int]:
        units = ct.ComputeUnit[device]
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(str(self._path), units)
        operations = plan.model_structure.program.functions[function].block.operations
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, operations)
        kinds = (type(usage.preferred_compute_device).__name__ for usage in usages if usage)
        return dict(
            Counter(kind.removeprefix("ML").removesuffix("ComputeDevice") for kind in kinds)
        )


class Predictor:
    """One loaded function."""

    def __init__(self, path: Path, device: str, function: str | None) -> None:
        self._path, self._function, units = path, function, ct.ComputeUnit[device]
        self._model = ct.models.CompiledMLModel(str(path), units, function_name=function)

    def __call__(self, calls: Sequence[Mapping[str, Any]]) -> list[Any]:
        """The `logits` of each set of inputs, from one call of `predict`."""
        held = []
        for slot, inputs in enumerate(calls):
            buffers = _BUFFERS.setdefault((self._path, self._function, slot), {})
            for name, value in inputs.items():
                if name not in buffers:
                    buffers[name] = np.empty(value.shape, value.dtype)
                buffers[name][...] = value
            held.append(dict(buffers))
        return [outputs["logits"] for outputs in self._model.predict(held)]
