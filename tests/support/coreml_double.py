"""A stand-in for Core ML's compiled model, for machines that are not Macs.

It loads the real saved package and evaluates each operation with MIL's own value inference,
rounding every result to the operation's type. It refuses what Core ML refuses.
"""

import ctypes
import os
import platform
import resource
import shutil
import sys
import time
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from models.graphs.numpy_ops import NumpyOps

ON_A_MAC = sys.platform == "darwin"
_TYPES = {131104: np.int32, 65568: np.float32, 65552: np.float16}  # ArrayFeatureType
_ANSWERS = {}
_WIDE = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)  # beats `astype`
_ONLY_UNITS = os.environ.get("TEST_COMPUTE_UNITS")  # for Macs without a GPU or Neural Engine


def install(patch, failures=(), costs=None, plan_fails=False, with_coremltools=True):
    """On a Mac, only the failures and costs are installed.

    A failure is `how` it fails, and may be limited to some `units`, `functions` (None for a
    published package) or `lengths`, or to the `serving` process. See `_troubled` for each `how`.
    `costs` gives each unit's seconds for a call, and for each slot times its lane's length.
    """
    if not ON_A_MAC:
        patch(platform, "mac_ver", lambda: ("15.4", ("", "", ""), "arm64"))
    if not with_coremltools:
        return
    from models.runtimes import timing
    from models.runtimes.coreml.apple import ct

    if not ON_A_MAC:
        patch(ct.models.utils, "compile_model", compile_model)
        patch(ct.models, "CompiledMLModel", CompiledModel)
        patch(ct.models.compute_plan, "MLComputePlan", ComputePlan)
    if plan_fails:
        patch(ct.models.compute_plan, "MLComputePlan", None)
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now + time.perf_counter() / 1e9)
    if costs:  # with a trace of real time, for OpenVINO's calls
        patch(timing, "time", clock)
    if failures or costs or _ONLY_UNITS:
        troubled = _troubled(ct.models.CompiledMLModel, failures, costs or {}, clock)
        patch(ct.models, "CompiledMLModel", troubled)


def spare(patch, shapes=((128, 1),)):
    """Builds made in this process get few functions and probes, since the double is slow."""
    from models.probes import Probes
    from models.runtimes.coreml import build

    patch(build, "_SHAPES", shapes)
    patch(build, "Probes", SimpleNamespace(compute=partial(Probes.compute, most=12)))


def _troubled(base, failures, costs, clock):
    is_serving = "models.host" in " ".join(sys.orig_argv)

    class Troubled(base):
        def __init__(self, path, compute_units, function_name=None):
            self._cost = costs.get(compute_units.name, (1, 0))
            self._failures = [
                failure
                for failure in failures
                if compute_units.name in failure.get("units", [compute_units.name])
                and function_name in failure.get("functions", [function_name])
                and failure.get("serving", is_serving) == is_serving
            ]
            hows = {failure["how"] for failure in self._failures}
            if "refuses" in hows:
                raise RuntimeError("`.functionName` property must be `nil`")
            _die_of(hows, "loading")
            units = type(compute_units)[_ONLY_UNITS] if _ONLY_UNITS else compute_units
            super().__init__(path, units, function_name)

        def predict(self, data):
            lanes, length = data[0]["input_ids"].shape
            hows = {
                failure["how"]
                for failure in self._failures
                if length in failure.get("lengths", [length])
            }
            _die_of(hows, "running")
            clock.now += len(data) * (self._cost[0] + self._cost[1] * lanes * length**2)
            return [{"logits": _spoilt(each["logits"], hows)} for each in super().predict(data)]

    return Troubled


def _die_of(hows, doing):
    if f"crashes {doing}" in hows:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if f"hangs {doing}" in hows:
        ctypes.PyDLL(None).sleep(600)  # with the GIL held, as in Core ML


def _spoilt(logits, hows):
    is_fp16 = np.array_equal(logits, logits.astype(np.float16))
    if "strays in fp16" in hows and is_fp16:
        return logits + np.float32(0.5)
    if "mixes up slots" in hows:
        return np.concatenate([logits[:, :-1], logits[:, -1:] / 9], axis=1)
    if "is unsure" in hows:
        return logits / 4
    return logits * np.nan if "gives NaN" in hows else logits


def compile_model(model, destination_path):
    if not model.endswith(".mlpackage") or not destination_path.endswith(".mlmodelc"):
        raise ValueError("compile_model takes an .mlpackage and writes an .mlmodelc")
    if any(path.is_symlink() for path in Path(model).rglob("*")):
        raise RuntimeError("a package with symlinks does not compile")
    shutil.copytree(model, destination_path)


@cache
def load_package(path):
    import coremltools as ct
    from coremltools.converters.mil.frontend.milproto.load import load

    data = Path(path, "Data/com.apple.CoreML")
    spec = ct.models.utils.load_spec(str(data / "model.mlmodel"))
    return spec, load(spec, spec.specificationVersion, str(data / "weights"))


class CompiledModel:
    def __init__(self, path, compute_units, function_name=None):
        import coremltools as ct

        ct.ComputeUnit(compute_units)
        if not isinstance(path, str) or not path.endswith(".mlmodelc"):
            raise TypeError("path must be the string of an .mlmodelc")
        spec, program = load_package(path)
        described = {function.name: function for function in spec.description.functions}
        description = described[function_name] if function_name else spec.description
        self._inputs = {each.name: each.type.multiArrayType for each in description.input}
        self._function = program.functions[function_name or "main"]
        self._identity = id(self._function)

    def predict(self, data):
        calls = [data] if isinstance(data, dict) else data
        for inputs in calls:
            self._check(inputs)
        outputs = []
        for inputs in calls:  # evaluating is slow, and a node's timings repeat one input
            known = self._identity, *(value.tobytes() for value in inputs.values())
            if known not in _ANSWERS:
                _ANSWERS[known] = self._evaluate(inputs)
            outputs.append(_ANSWERS[known])
        return outputs[0] if isinstance(data, dict) else outputs

    def _check(self, inputs):
        if inputs.keys() != self._inputs.keys():
            raise RuntimeError(f"inputs are {sorted(inputs)}, not {sorted(self._inputs)}")
        for name, value in inputs.items():
            wanted = self._inputs[name]
            if value.dtype != _TYPES[wanted.dataType] or value.shape != tuple(wanted.shape):
                raise RuntimeError(f"{name} is {value.dtype} {value.shape}")
            if not value.flags.writeable:
                raise RuntimeError(f"{name} is read-only")

    def _evaluate(self, inputs):
        from coremltools.converters.mil import mil

        values = dict(inputs)
        for op in self._function.operations:
            [output] = op.outputs
            if op.op_type == "const":
                values[output.name] = output.val
                continue
            arguments = {name: values[var.name] for name, var in op.inputs.items()}
            if op.op_type == "gelu" and arguments["mode"] == "EXACT":  # MIL's takes each in turn
                result = NumpyOps().gelu(_widened(arguments["x"]))
            else:
                if op.op_type != "gather":  # whose table may be huge
                    arguments = {name: _widened(value) for name, value in arguments.items()}
                with mil.Function({}, opset_version=self._function.opset_version):
                    result = getattr(mil.Builder, op.op_type)(**arguments).val
            with np.errstate(over="ignore"):
                values[output.name] = np.asarray(
                    result, mil.types.nptype_from_builtin(output.dtype)
                )
        return {output.name: values[output.name] for output in self._function.outputs}


def _widened(value):
    """Apple's hardware adds up fp16 products in fp32, and NumPy is far faster in it."""
    is_half = getattr(value, "dtype", None) == np.float16
    return _WIDE[value.view(np.uint16)] if is_half else value


class MLCPUComputeDevice:
    pass


class ComputePlan:
    @classmethod
    def load_from_path(cls, path, compute_units):
        spec, program = load_package(path)
        functions = {name: SimpleNamespace(block=each) for name, each in program.functions.items()}
        plan = cls()
        plan._default = program.functions[spec.description.defaultFunctionName or "main"]
        plan.model_structure = SimpleNamespace(program=SimpleNamespace(functions=functions))
        return plan

    def get_compute_device_usage_for_mlprogram_operation(self, operation):
        if operation.op_type == "const" or operation.enclosing_block is not self._default:
            return None
        return SimpleNamespace(preferred_compute_device=MLCPUComputeDevice())
