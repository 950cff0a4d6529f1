"""A stand-in for Core ML's compiled model, for machines that are not Macs.

It loads the real saved package and evaluates each operation with MIL's own value inference,
rounding every result to the operation's type. It refuses what Core ML refuses.
"""

import platform
import shutil
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ON_A_MAC = sys.platform == "darwin"
_TYPES = {131104: np.int32, 65568: np.float32, 65552: np.float16}  # ArrayFeatureType


def install(patch, fp16_error=0.0, with_coremltools=True):
    """`fp16_error` is added to the logits of fp16 packages. On a Mac, only that is installed."""
    if not ON_A_MAC:
        patch(platform, "mac_ver", lambda: ("15.4", ("", "", ""), "arm64"))
    if not with_coremltools:
        return
    from models.runtimes.coreml.apple import ct

    if not ON_A_MAC:
        patch(ct.models.utils, "compile_model", compile_model)
        patch(ct.models, "CompiledMLModel", CompiledModel)
        patch(ct.models.compute_plan, "MLComputePlan", ComputePlan)
    if fp16_error:
        patch(ct.models, "CompiledMLModel", _skewed(ct.models.CompiledMLModel, fp16_error))


def _skewed(base, error):
    class Skewed(base):
        def predict(self, data):
            outputs = super().predict(data)
            for output in outputs:
                if np.array_equal(output["logits"], output["logits"].astype(np.float16)):
                    output["logits"] = output["logits"] + np.float32(error)
            return outputs

    return Skewed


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

    def predict(self, data):
        calls = [data] if isinstance(data, dict) else data
        for inputs in calls:
            self._check(inputs)
        outputs = list(map(self._evaluate, calls))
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
            arguments = {name: _widened(values[var.name]) for name, var in op.inputs.items()}
            with mil.Function({}, opset_version=self._function.opset_version):
                result = getattr(mil.Builder, op.op_type)(**arguments).val
            with np.errstate(over="ignore"):
                values[output.name] = np.asarray(
                    result, mil.types.nptype_from_builtin(output.dtype)
                )
        return {output.name: values[output.name] for output in self._function.outputs}


def _widened(value):
    """Apple's hardware adds up fp16 products in fp32, and NumPy is far faster in it."""
    return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value


class MLCPUComputeDevice:
    pass


class ComputePlan:
    @classmethod
    def load_from_path(cls, path, compute_units):
        functions = {
            name: SimpleNamespace(block=function)
            for name, function in load_package(path)[1].functions.items()
        }
        plan = cls()
        plan.model_structure = SimpleNamespace(program=SimpleNamespace(functions=functions))
        return plan

    def get_compute_device_usage_for_mlprogram_operation(self, operation):
        if operation.op_type == "const":
            return None
        return SimpleNamespace(preferred_compute_device=MLCPUComputeDevice())
